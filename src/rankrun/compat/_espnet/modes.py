"""Builds each mode's commands. Nothing is started or written here, so a bad request leaves no trace."""

import os
import shutil
import uuid
from argparse import Namespace

from rankrun._base.errors import UsageError
from rankrun.compat._espnet.flags import DEFAULT_CMD, DEFAULT_ENVFILE, Slot, read_hosts, split_cmd

_TORCH_PORT = 29500
# Their double quotes make a job script put them in single ones, and so leave them as they are.
_DIE_ON_FAILURE = '"$@" || { echo "exit code $? on $(hostname)" >&2; kill $$; }'
_STOP_THE_STEP = (
    'trap : USR1 USR2; trap "exit 1" TERM; "$@" || '
    '{ code=$?; trap "" TERM; scancel --signal=TERM "$SLURM_JOB_ID.$SLURM_STEP_ID"; exit $code; }'
)


class Request:
    """Checked flags. Ranks start by ssh with `slots`, through a job script with `script`, or else here."""

    def __init__(self, flags: Namespace) -> None:
        self.flags = flags
        first, *rest = flags.args
        self.child: list[str] = [*(first.split() if flags.debug else [first]), *rest]
        if not first.strip():
            raise UsageError("the trainer's command is empty. Give it after --, as in -- python train.py.")
        words = split_cmd(flags.cmd)
        self.slots: list[Slot] = [] if flags.host is None else read_hosts(flags.host, flags.ngpu)
        self.script = [] if self.slots else _job_script(words, flags.num_nodes)
        self.init_file = None
        if (self.slots or flags.num_nodes > 1) and not (flags.master_port or flags.master_addr):
            self.init_file = os.path.abspath(f"{flags.init_file_prefix}{uuid.uuid4()}")

    @property
    def envfile(self) -> str | None:
        name: str | None = self.flags.envfile
        return None if name == DEFAULT_ENVFILE and not os.path.exists(name) else name

    def on_one_node(self) -> list[str]:
        return self._child(self.flags.ngpu, str(self.flags.multiprocessing_distributed))

    def by_ssh(self, rank: int, free_port: int) -> list[str]:
        device = self.slots[rank].device
        place = ["--local_rank", "none" if device is None else str(device), "--dist_rank", str(rank)]
        place += ["--dist_world_size", str(len(self.slots))]
        gpus = int(device is not None)
        return [*self._child(gpus, "false"), *place, *self._meeting(free_port), *_backend(gpus)]

    def by_script(self, log: str) -> list[str]:
        gpus, nodes = self.flags.ngpu, str(self.flags.num_nodes)
        script = [*self.script, "--gpu", str(gpus)]
        if self.flags.num_nodes <= 1:
            return [*script, log, *self.on_one_node()]
        slurm = os.path.basename(script[0]) == "slurm.pl"
        script += ["--num_threads", str(max(gpus, 1)), "--num_nodes", nodes, log]
        script += _srun() if slurm else _mpirun(nodes)
        child = [*self._child(gpus, "true"), "--dist_launcher", "slurm" if slurm else "mpi"]
        return [*script, *child, *self._meeting(_TORCH_PORT), *_backend(gpus)]

    def _child(self, gpus: int, multiprocessing: str) -> list[str]:
        return [*self.child, "--ngpu", str(gpus), "--multiprocessing_distributed", multiprocessing]

    def _meeting(self, fallback_port: int) -> list[str]:
        if self.init_file:
            return ["--dist_init_method", f"file://{self.init_file}"]
        first_host = self.slots[0].host.rpartition("@")[2] if self.slots else None
        address = self.flags.master_addr or first_host
        port = ["--dist_master_port", str(self.flags.master_port or fallback_port)]
        return [*port, "--dist_master_addr", address] if address else port


def _srun() -> list[str]:
    """Gives an srun that stops a failed task's peers. Its own --kill-on-bad-exit may drop the traceback."""
    is_decided = "SLURM_KILL_BAD_EXIT" in os.environ
    return ["srun", "--export=ALL", *([] if is_decided else ["sh", "-c", _STOP_THE_STEP, "sh"])]


def _mpirun(nodes: str) -> list[str]:
    """Gives an mpirun that stops a failed task's peers. MPICH's does so only when one dies of a signal."""
    is_hydra = "hydra" in os.path.basename(os.path.realpath(shutil.which("mpirun") or "mpirun"))
    return ["mpirun", "-np", nodes, *(["sh", "-c", _DIE_ON_FAILURE, "sh"] if is_hydra else [])]


def _backend(gpus: int) -> list[str]:
    return [] if gpus else ["--dist_backend", "gloo"]


def _job_script(words: list[str], nodes: int) -> list[str]:
    name = os.path.basename(words[0])
    if nodes > 1 and name in ("run.pl", "ssh.pl"):
        raise RuntimeError(
            f"{name} cannot start a job on {nodes} nodes. Name them with --host, or give --cmd a queue's "
            "script, such as slurm.pl."
        )
    if words[0] == DEFAULT_CMD and not os.path.lexists(DEFAULT_CMD):
        return []
    if not shutil.which(words[0]):
        raise RuntimeError(
            f"--cmd must begin with a job script, such as {DEFAULT_CMD}, and {words[0]!r} is not found "
            "or not executable."
        )
    return words
