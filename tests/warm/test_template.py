"""A template checks each import as it goes, and leaves to the ranks what a fork would get wrong."""

import pytest

SCRIPT = """
    import os, good, doubtful
    print(os.environ["RANK"], good.PID != os.getpid(), doubtful.PID != os.getpid())
"""
PID = "import os\nPID = os.getpid()\n"


@pytest.fixture
def preload(cli):
    def preload(doubtful, modules="good,doubtful"):
        cli.write(PID, "good.py")
        cli.write(PID + doubtful, "doubtful.py")
        return cli.run("-n", 2, "--preload", modules, cli.write(SCRIPT))

    return preload


def test_a_module_is_imported_once_for_all_ranks(preload):
    result = preload("").ok()
    assert (result.lines, result.stderr) == (["0 True True", "1 True True"], "")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("os.environ['RANK']", "RANK"),
        ("os.getenv('LOCAL_RANK')", "reads LOCAL_RANK"),
        ("'WORLD_SIZE' in os.environ", "reads WORLD_SIZE"),
        ("import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()", "threads"),
    ],
)
def test_an_unfit_module_is_left_to_the_ranks(preload, code, reason):
    result = preload(code).ok()
    assert result.lines == ["0 True False", "1 True False"]
    assert result.stderr.count("doubtful was not preloaded") == 1
    assert reason in result.stderr


def test_an_import_that_ends_the_template_means_a_cold_start(preload):
    result = preload("if not os.path.exists('tried'):\n os.mkdir('tried')\n os._exit(1)").ok()
    assert result.lines == ["0 False False", "1 False False"]
    assert "ended the interpreter" in result.stderr


def test_a_module_that_raises_fails_in_the_ranks(preload):
    result = preload("raise ValueError('broken')")
    assert result.returncode == 1
    assert result.stderr.count('doubtful.py", line 3') == 1


def test_what_an_import_prints_is_not_lost(preload):
    result = preload("import sys\nprint('out')\nprint('err', file=sys.stderr)").ok()
    assert "out" in result.lines
    assert "err" in result.stderr.splitlines()


def test_a_logging_handler_made_by_an_import_writes_to_each_ranks_stream(cli, tmp_path):
    cli.write("import logging\nlogging.basicConfig(format='%(message)s')", "setup.py")
    cli.run(
        "-n",
        2,
        "--preload",
        "setup",
        "--log-dir",
        "logs",
        "-c",
        "import logging, os; logging.error(os.environ['RANK'])",
    ).ok()
    assert [(tmp_path / f"logs/rank-{rank}.log").read_text() for rank in (0, 1)] == ["0\n", "1\n"]


def test_a_missing_module_is_reported(preload):
    result = preload("", "good,no_such_module")
    assert result.returncode == 2
    assert "no_such_module" in result.stderr


def test_a_programs_file_may_have_the_name_of_a_module_that_rankrun_uses(cli):
    cli.write("OWN = True", "queue.py")
    cli.write("OWN = True", "json.py")
    script = cli.write("import queue, json\nprint(queue.OWN, json.OWN)")
    for start in (["--cold"], ["--preload", "decimal"]):
        assert cli.run(*start, script).ok().stdout == "True True\n"
