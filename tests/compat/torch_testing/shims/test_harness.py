"""What the subclass relies on in torch's MultiProcessTestCase."""

import pytest


@pytest.mark.slow
@pytest.mark.torch
def test_torch_starts_a_process_with_these_arguments_and_leaves_while_it_handles_the_error(cli):
    code = """
        import multiprocessing, os
        from unittest import mock
        from rankrun.compat._torch_testing.shims import harness

        class Case(harness.TorchsCase):
            world_size = 1
            def test(self):
                raise LookupError("mine")

        case, process = Case("test"), mock.Mock()
        case.setUp()
        assert not harness.starts_its_own(case) and harness.time_limit(case) == 300
        case._start_processes(process)
        given, call = process.call_args.kwargs, harness.CaseCall.of(case)
        assert repr(given["target"]) == repr(call.target())
        assert given["args"][:3] == (0, call.name, call.file_name)
        assert given["kwargs"] == {"fake_pg": call.fake_pg}
        os.remove(call.file_name)
        ours, theirs = multiprocessing.Pipe()
        try:
            call.run(0, theirs)
        except SystemExit as leaving:
            error = harness.without_its_frames(leaving.__context__)
            print(leaving.code == harness.ERROR_CODE, type(error).__name__, error.__traceback__.tb_next)
        assert "GPU" in harness.skip_reason(79) and not harness.skip_reason(1)
    """
    done = cli.python(cli.write(code)).ok()
    older_torchs_note = "Fail to import hypothesis in common_utils, tests are not derandomized\n"
    assert (
        done.stdout.removeprefix(older_torchs_note) == "True LookupError None\n" and "mine" not in done.stderr
    )
