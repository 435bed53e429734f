"""Reading torchrun's words and variables, with no job run."""

import random

import pytest

from rankrun._base.errors import UsageError
from rankrun._cli import parser
from rankrun._cli.explain import help_text
from rankrun._cli.flags import OWN, TORCHRUN


def command(line, **environ):
    return parser.command_of(*parser.split(line.split()), environ)


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("--nproc_per_node=4", "nproc_per_node", 4),
        ("--nproc 4", "nproc_per_node", 4),
        ("--redirect=3", "redirects", 3),
        ("-r3", "redirects", 3),
        ("-t=0:1,12:2", "tee", {0: 1, 12: 2}),
        ("--local_ranks 0,2", "local_ranks_filter", {0, 2}),
        ("--duplicate-stdout a,,b,c", "duplicate_stdout_filters", ["a,b", "c"]),
        ("--rdzv_e=h:1", "rdzv_endpoint", "h:1"),
        ("--he", "help", True),
        ("--role a --role b", "role", "b"),
    ],
)
def test_spellings(line, key, value):
    assert parser.split([*line.split(), "x.py", "--role", "-h"]) == ({key: value}, ["x.py", "--role", "-h"])


@pytest.mark.parametrize(
    ("line", "environ", "said"),
    [
        ("--rdzv x", {}, "--rdzv could be --rdzv-backend or"),
        ("--hostfil f x", {}, "Did you mean --hostfile"),
        ("--tee 4 x", {}, "--tee needs 0 .* not '4'"),
        ("-r 0:1,2 x", {}, "--redirects needs"),
        ("--local-ranks-filter a x", {}, "local ranks"),
        ("--signals-to-handle SIGKILL x", {}, "can be caught"),
        ("--signals-to-handle TERM x", {}, "as in SIGTERM"),
        ("--start-method thread x", {}, "spawn or fork or forkserver"),
        ("--numa-binding near x", {}, "core-complex"),
        ("--logs-specs mine x", {}, "--logs-specs .*plug-ins.*'mine'"),
        ("--event-log-handler mine x", {}, "--event-log-handler .*'mine'"),
        ("--nproc-per-node tpu x", {}, "'tpu'"),
        ("--shutdown-timeout -1 x", {}, "0 or more"),
        ("--standalone=1 x", {}, "takes no value"),
        ("-m --no-python x", {}, "Give one of them"),
        ("--log-dir /dev/null --duplicate-stderr-filters a x", {}, "write to files"),
        ("x", {"PET_STANDALONE": "true"}, "PET_STANDALONE needs a whole number, not 'true'"),
        ("x", {"PET_TEE": "both"}, "PET_TEE needs"),
        ("x", {"PET_NPROC_PER_NODE": "many"}, "'many'. It comes from PET_NPROC_PER_NODE"),
        ("x", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "soon"}, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT needs"),
        ("x", {"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}, "TORCHELASTIC_ENABLE_FILE_TIMER .*not supported"),
    ],
)
def test_refusals(line, environ, said):
    with pytest.raises(UsageError, match=said):
        command(line, **environ)


def test_the_command_line_beats_a_variable_even_in_other_words():
    pod = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_NPROC_PER_NODE": "8", "PET_MAX_RESTARTS": "3"}

    def layout(line):
        options = command(line, **pod).options
        return options.nnodes, options.node_rank, options.nproc_per_node, options.max_restarts

    assert layout("x") == ("2", 1, 8, 3)
    assert layout("--node-rank 0 x") == ("2", 0, 8, 3)
    assert layout("--standalone x") == layout("--hosts a,b x") == (None, None, 8, 3)
    assert layout("-n 2 x") == (None, None, None, 3)
    assert command("--no-python x", PET_MODULE="1").program.kind == "command"
    assert command("--tee 1 x", PET_TEE="nonsense", PET_RDZV_ENDPOINT="").values == {"tee": 1}


def test_which_shutdown_timeout_counts():
    def grace(line, **environ):
        options = command(line, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="40", **environ).options
        return options.grace_after_signal, options.grace_after_failure

    assert grace("x") == (40, 30)
    assert grace("x", PET_SHUTDOWN_TIMEOUT="50") == (50, 30)
    assert grace("--shutdown-timeout 60 x", PET_SHUTDOWN_TIMEOUT="50") == (60, 30)
    assert grace("--grace 7 x") == (7, 7)


def test_run_path_overrides_the_other_kinds_and_the_interpreter():
    given = command("--run-path -m --no-python x.py", PYTHON_EXEC="/opt/python3")
    assert (given.program.kind, given.options.python) == ("script", None)


def test_python_exec():
    assert command("x.py", PYTHON_EXEC="/opt/python3.12").options.python == "/opt/python3.12"
    assert command("--python mine x.py", PYTHON_EXEC="/opt/python3").options.python == "mine"
    assert command("--no-python ls", PYTHON_EXEC="wrap").program[:3] == ("command", "ls", [])
    assert command("x.py a", PYTHON_EXEC="wrap").program[:3] == ("command", "wrap", ["-u", "x.py", "a"])


def test_any_words_give_a_command_or_a_usage_error():
    rng = random.Random(5)
    flags = [*OWN, *TORCHRUN]
    texts = ["", "0", "3", "-1", "1:2", "0:1,", ",,", "nan", "²", "9" * 5000, "a=b", "\udcff", "--", "x.py"]
    accepted = 0
    for _ in range(4000):
        words = []
        for flag in rng.sample(flags, 2):
            words += [flag.name[: rng.choice([4, 99, 99])], *[rng.choice(texts)] * bool(flag.metavar)]
        try:
            environ = {f"PET_{rng.choice(TORCHRUN).key.upper()}": rng.choice(texts)}
            accepted += bool(parser.command_of(*parser.split([*words, "x.py"]), environ))
        except UsageError:
            pass
    assert accepted > 200


def test_help_fits_a_screen_and_names_every_flag():
    text = help_text()
    own, _, theirs = text.partition("torchrun's options")
    assert len(text.splitlines()) <= 45
    assert max(map(len, text.splitlines())) <= 100
    assert all(flag.name in own for flag in OWN)
    assert all(flag.name in theirs for flag in TORCHRUN)
