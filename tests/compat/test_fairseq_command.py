"""`python -m rankrun.compat.fairseq`, on a stand-in for the package. tests/integration has the real one."""

import json
import sys

import pytest

FAIRSEQ = [sys.executable, "-m", "rankrun.compat.fairseq"]
TRAIN = """
    import json, sys
    early = "fairseq" in sys.modules
    from fairseq.distributed import utils as distributed_utils
    from fairseq.distributed.utils import call_main

    def cli_main():
        assert distributed_utils.call_main is call_main and not early
        print(json.dumps([call_main.__module__, __name__, sys.argv[1:], sys.path[0]]))
        return 3

    if __name__ == "__main__":
        sys.exit(cli_main())
"""


@pytest.mark.parametrize(
    ("program", "name", "first"),
    [
        ("fairseq-train", "fairseq_cli.train", "site"),
        ("site/fairseq_cli/train.py", "__main__", "site/fairseq_cli"),
        ("-m fairseq_cli.train", "__main__", ""),
    ],
)
def test_a_program_runs_as_it_would_but_on_the_adapter(cli, program, name, first):
    cli.write(TRAIN, "site/fairseq_cli/train.py")
    cli.write("def call_main(): ...", "site/fairseq/distributed/utils.py")
    cli.write("Name: fairseq", "site/fairseq-0.dist-info/METADATA")
    commands = "[console_scripts]\nfairseq-train = fairseq_cli.train:cli_main"
    cli.write(commands, "site/fairseq-0.dist-info/entry_points.txt")
    done = cli.run(*program.split(), "--help", "a b", command=FAIRSEQ, env={"PYTHONPATH": "site"})
    assert done.returncode == 3, done
    expected = ["rankrun.compat.fairseq", name, ["--help", "a b"], str(cli.folder / first)]
    assert json.loads(done.stdout) == expected


@pytest.mark.parametrize(
    ("words", "told"), [("", "name the program"), ("-m", "name the program"), ("trian", "trian is neither")]
)
def test_a_missing_program_is_named(cli, words, told):
    done = cli.run(*words.split(), command=FAIRSEQ)
    assert (done.returncode, told in done.stderr, "usage:" in done.stderr) == (2, True, True), done
