import subprocess
import sys

import pytest

from rankrun._environ.gpus import visible_gpus


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return str(root)


@pytest.mark.parametrize(
    ("env", "ids"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3, 1"}, ["3", "1"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-8932f937,MIG-41b3"}, ["GPU-8932f937", "MIG-41b3"]),
        ({"CUDA_VISIBLE_DEVICES": "0,2,-1,1"}, ["0", "2"]),
        ({"CUDA_VISIBLE_DEVICES": "0,"}, ["0"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, []),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, []),
        ({"HIP_VISIBLE_DEVICES": "1", "ROCR_VISIBLE_DEVICES": "4,6"}, ["1"]),
        ({"ROCR_VISIBLE_DEVICES": "4,6"}, ["0", "1"]),
    ],
)
def test_a_variable_is_trusted_over_the_device_files(tmp_path, env, ids):
    assert visible_gpus(env, make(tmp_path, {"dev/nvidia0": ""})) == ids


def test_no_devices(tmp_path):
    assert visible_gpus({}, str(tmp_path)) == []


def test_a_containers_cards_count_from_zero(tmp_path):
    files = dict.fromkeys(["dev/nvidia2", "dev/nvidia5", "dev/nvidiactl", "dev/nvidia-uvm"], "")
    assert visible_gpus({}, make(tmp_path, files)) == ["0", "1"]


def test_amd_cards_need_their_render_device(tmp_path):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    files = {
        "dev/kfd": "",
        "dev/dri/renderD128": "",
        f"{nodes}/0/properties": "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0\n",
        f"{nodes}/1/properties": "simd_count 416\ndrm_render_minor 128\n",
        f"{nodes}/2/properties": "simd_count 416\ndrm_render_minor 129\n",
    }
    root = make(tmp_path, files)
    assert visible_gpus({}, root) == ["0"]
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "1"}, root) == ["1"]


def test_it_imports_nothing_slow():
    # Run as a file and without site, so that only its own imports count.
    code = "import sys; exec(open(sys.argv[1]).read()); print(*sys.modules)"
    argv = [sys.executable, "-ISc", code, visible_gpus.__code__.co_filename]
    modules = subprocess.check_output(argv, text=True, timeout=60).split()
    assert not {"dataclasses", "subprocess", "re", "typing"} & set(modules)
