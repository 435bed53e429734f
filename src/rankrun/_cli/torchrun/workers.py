"""Gives each rank the variables, GPU and processors that torchrun's flags ask for."""

import os
from collections.abc import Mapping

from rankrun._base.errors import UsageError
from rankrun._cli.parser import Command
from rankrun._driver.api import RankCommand
from rankrun._environ.gpus import showing
from rankrun._model.plan import Plan
from rankrun._model.program import Program
from rankrun._model.ranks import RankSpec
from rankrun._transport.table import traits_of

# Libraries size their thread pools and count their devices as they load.
_COLD = {
    "virtual_local_rank": "--virtual-local-rank gives each rank its own GPU, which an import may look for",
    "numa_binding": "--numa-binding gives each rank its own processors, which an import may count",
}


class Workers:
    """Adapts the ranks of one command. It raises UsageError at once for what these nodes cannot do."""

    def __init__(self, command: Command, plan: Plan, environ: Mapping[str, str]) -> None:
        self.program = command.program
        self.here = traits_of(plan).is_local
        self.why_cold = next((why for key, why in _COLD.items() if command.values.get(key)), "")
        self._values, self._options = command.values, command.options
        self._env = {**(environ if self.here else {}), **(command.options.env or {})}
        self._gpus: list[str] | None = None
        self._processors: list[set[int]] = []
        needed = max(max(node.gpus, default=len(node.ranks) - 1) + 1 for node in plan.nodes)
        if self._values.get("virtual_local_rank"):
            self._share_gpus(needed)
        if mode := self._values.get("numa_binding"):
            self._bind(mode, needed)

    def adapt(self, rank: RankSpec, usual: RankCommand) -> RankCommand:
        args, variables = usual.args, dict(usual.variables)
        values, index = self._values, rank.gpus[rank.local_rank] if rank.gpus else rank.local_rank
        if "role" in values:
            variables["ROLE_NAME"] = values["role"]
        if "signals_to_handle" in values:
            variables["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(values["signals_to_handle"])
        if values.get("virtual_local_rank"):
            gpu = self._gpus[index % len(self._gpus)] if self._gpus else str(index)
            variables |= {**showing([gpu], self._env), "LOCAL_RANK": "0"}
            if rank.gpus:  # the node may have bound them through this list, which ROCm prefers
                variables["HIP_VISIBLE_DEVICES"] = gpu
            if "FLAGS_selected_gpus" in variables:
                variables["FLAGS_selected_gpus"] = "0"
        if self._processors:
            listed = ",".join(map(str, sorted(self._processors[index % len(self._processors)])))
            if self.program.kind == "command":
                args = ["-c", listed, *args]
            else:
                variables["RANKRUN_CPUS"] = listed
        return RankCommand(args, variables)

    def _share_gpus(self, needed: int) -> None:
        name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in self._env else "CUDA_VISIBLE_DEVICES"
        listed = self._env.get(name)
        if listed is None and not self.here:
            raise UsageError(
                "--virtual-local-rank needs the GPUs of the other nodes. Name them with "
                "--env CUDA_VISIBLE_DEVICES=0,1,..., or start a rankrun on each node."
            )
        if listed is not None:
            self._gpus = [gpu.strip() for gpu in listed.split(",") if gpu.strip()]
            if len(self._gpus) < needed:
                raise UsageError(
                    f"--virtual-local-rank needs {needed} GPUs on a node, and {name} is "
                    f"{listed!r}. Run fewer ranks, or list more GPUs."
                )

    def _bind(self, mode: str, needed: int) -> None:
        if not self.here or not hasattr(os, "sched_getaffinity"):
            raise UsageError(
                "--numa-binding binds only this machine's ranks, on Linux. "
                "Start a rankrun on each node, or leave it out."
            )
        from rankrun._cli.torchrun.numa import processors

        self._processors = processors(mode, self._env, os.sched_getaffinity(0))
        if len(self._processors) < needed:
            raise UsageError(
                f"--numa-binding needs an NVIDIA GPU for each of {needed} ranks, and finds "
                f"{len(self._processors)}. Run fewer ranks, or leave it out."
            )
        if self.program.kind == "command":  # it runs no code of rankrun's, which could bind it
            self.program = Program("command", "taskset", [self.program.target, *self.program.args])
