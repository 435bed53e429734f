"""An adapter shows no name beyond its `__all__`, which test_structure.py pins, and loads no framework."""

import pytest


@pytest.mark.parametrize("tool", ["espnet", "fairseq", "modelscope", "monai", "multiprocessing", "paddle"])
def test_an_adapter_defines_only_its_names_and_imports_no_framework(cli, tool):
    code = f"""
        import sys, rankrun.compat.{tool} as it
        own = [name for name, value in vars(it).items() if getattr(value, "__module__", "") == it.__name__]
        print(it.__all__)
        print(sorted(name for name in own if name[0] != "_"))
        assert "torch" not in sys.modules and "paddle" not in sys.modules
    """
    exported, defined = cli.python(cli.write(code)).ok().stdout.splitlines()
    assert exported == defined
