"""What tests of every area share: the runner, the leak check and the table of faults."""

import pytest

pytest.register_assert_rewrite("support.faults", "support.running")
