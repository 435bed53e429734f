"""Each name by which a program can reach torch's launchers leads to an adapter."""

import pytest

PROGRAM = """
    import sys

    def work(index, name):
        print(name, "rankrun._rank.main" in sys.modules, flush=True)

    if __name__ == "__main__":
        assert "torch" not in sys.modules
        import torch.multiprocessing as mp
        from torch.distributed import launch, launcher, run

        show = ["sh", "-c", 'echo $0 ${RANKRUN_RUN_ID:+True}']
        run.main(["--no-python", *show, "main"])
        launch.main(["--no-python", "--use-env", *show, "launch"])
        launcher.elastic_launch(launcher.LaunchConfig(1, 1, 1), work)(0, "elastic")
        mp.start_processes(work, ["fork"], start_method="fork")
        mp.start_processes(work, ["start"])
        mp.spawn(work, ["spawn"])
        assert "rankrun" in run.get_args_parser().description
"""


@pytest.mark.slow
@pytest.mark.torch
def test_torchs_names_are_replaced_when_it_is_imported(cli):
    result = cli.python("-m", "rankrun.compat", cli.write(PROGRAM)).ok()
    assert result.lines == [
        "elastic True",
        "fork False",
        "launch True",
        "main True",
        "spawn True",
        "start True",
    ]
