"""torch's DefaultLogsSpecs still keeps its arguments where the shim reads them."""

import pytest

from rankrun.compat._torchrun.shims.logs_specs import settings_of


@pytest.mark.torch
def test_every_argument_is_found(tmp_path):
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

    given = {"log_dir": str(tmp_path), "redirects": Std.ERR, "tee": {0: Std.ALL}, "local_ranks_filter": {1}}
    assert settings_of(DefaultLogsSpecs(**given)) == given
