"""Each name by which a program can reach torch's launchers leads to an adapter."""

import pytest

NAMES = """
    import sys
    assert "torch" not in sys.modules
    import torch.distributed.launch, torch.distributed.launcher
    from torch.distributed import launch, launcher, run
    from rankrun.compat import torchrun

    assert run.main is torchrun.main and run.parse_args is torchrun.parse_args
    assert run.run is launch.run is torchrun.run
    assert run.get_args_parser is launch.get_args_parser is torchrun.get_args_parser
    assert run.elastic_launch is launcher.elastic_launch is torchrun.elastic_launch
    launch.main(["--nproc-per-node=2", "--no-python", "--use-env", "printenv", "RANKRUN_RUN_ID"])
"""


@pytest.mark.slow
@pytest.mark.torch
def test_torchs_names_are_replaced_when_it_is_imported(cli):
    first, second = cli.python("-m", "rankrun.compat", cli.write(NAMES)).ok().lines
    assert first == second
