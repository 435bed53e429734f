import pytest

NAMES = {
    "espnet": ["get_parser", "main"],
    "fairseq": ["call_main", "distributed_init", "infer_init_method"],
    "modelscope": ["DistributedTestCase"],
    "monai": ["DistCall", "DistTestCase", "TimedCall"],
    "paddle": ["TestCollectiveAPIRunnerBase", "TestDistBase", "runtime_main"],
}


@pytest.mark.parametrize("tool", NAMES)
def test_an_adapter_defines_only_its_names_and_imports_no_framework(cli, tool):
    code = f"""
        import sys, rankrun.compat.{tool} as it
        own = [name for name, value in vars(it).items() if getattr(value, "__module__", "") == it.__name__]
        print(it.__all__, sorted(name for name in own if name[0] != "_"))
        assert "torch" not in sys.modules and "paddle" not in sys.modules
    """
    assert cli.python(cli.write(code)).ok().stdout == f"{NAMES[tool]} {NAMES[tool]}\n"
