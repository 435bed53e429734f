"""What torch and tempfile undo at exit, and that the shim finds it."""

import pytest


@pytest.mark.torch
@pytest.mark.parametrize("spared", [False, True])
def test_an_operator_is_taken_back_at_exit_unless_spared(plain_torch, spared):
    plain_torch.check(f"""
        import weakref
        from rankrun._rank.shims.python_exit import run_exit_handlers
        from rankrun._warm.shims.teardown import spare_operators

        library = torch.library.Library("toy", "DEF")
        library.define("noop() -> ()")
        others = []
        weakref.finalize(library, others.append, "ran")
        if {spared}:
            spare_operators()
        run_exit_handlers()
        assert ("toy::noop" in torch.library._defs) == {spared} and others == ["ran"]
    """)


@pytest.mark.parametrize("spared", [False, True])
def test_a_temporary_file_is_removed_at_exit_unless_spared(cli, tmp_path, spared):
    script = cli.write(f"""
        import tempfile
        from rankrun._warm.shims.teardown import spare_temporary_files

        file = tempfile.NamedTemporaryFile(dir=".", suffix=".made")
        if {spared}:
            spare_temporary_files()
    """)
    cli.python(script).ok()
    assert len(list(tmp_path.glob("*.made"))) == spared
