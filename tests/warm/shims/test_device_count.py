"""torch asks a driver for the number of GPUs only through the functions that the shim replaces."""

import pytest

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("setting", "counts"),
    [
        ("", (1, 2)),
        ("os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'", (2, 2)),
        ("torch.version.hip = '6.0'", (1, 3)),
    ],
)
def test_each_question_is_put_in_a_child(plain_torch, setting, counts):
    """Stand-ins take the place of the drivers, so this runs with a CPU build too."""
    plain_torch.check(f"""
        import importlib.util, os
        from rankrun._warm.shims.device_count import DeviceCounter

        def driver(count):
            def ask():
                with open("asked", "a") as file:
                    print(count, os.getpid() == template, file=file)
                return count
            return ask

        assert callable(torch.cuda._device_count_nvml) and callable(torch.cuda._device_count_amdsmi)
        template, native = os.getpid(), driver(1)
        torch._C._cuda_getDeviceCount = native
        torch.cuda._device_count_nvml, torch.cuda._device_count_amdsmi = driver(2), driver(3)
        {setting}
        with DeviceCounter():
            importlib.util.find_spec("any_module")
            assert torch.cuda.is_available() and torch.cuda.device_count() == {counts[1]}
        with open("asked") as file:
            assert set(file.read().splitlines()) == {{f"{{count}} False" for count in {counts}}}
        assert torch._C._cuda_getDeviceCount is native
    """)
