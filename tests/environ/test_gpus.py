"""GPUs are counted and chosen as torch would see them, on invented machines."""

import subprocess
import sys

import pytest

from rankrun._environ.gpus import narrowed, visible_gpus

FOUR_CARDS = {f"dev/nvidia{index}": "" for index in range(4)}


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
def test_a_variable_is_believed_where_no_card_is_found(tmp_path, env, ids):
    assert visible_gpus(env, str(tmp_path)) == ids


@pytest.mark.torch
@pytest.mark.parametrize(
    "listed", ["0,1,2,3,4,5,6,7", "3,1", "1,4,2", "5", "1,1", "0,01", "1gpu2,2a", "all", "0,x,1", "+2", ""]
)
def test_a_list_counts_as_it_does_for_torch(tmp_path, monkeypatch, listed):
    import torch

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 4)
    ids = visible_gpus({"CUDA_VISIBLE_DEVICES": listed}, make(tmp_path, FOUR_CARDS))
    assert len(ids) == torch.cuda._device_count_nvml()


def test_wsl_has_one_device_file_for_all_cards(tmp_path):
    stand_in = "#!/bin/sh\necho 'GPU 0: RTX (UUID: GPU-a)'; echo 'GPU 1: RTX (UUID: GPU-b)'\n"
    root = make(tmp_path / "nvidia", {"dev/dxg": "", "usr/lib/wsl/lib/nvidia-smi": stand_in})
    (tmp_path / "nvidia/usr/lib/wsl/lib/nvidia-smi").chmod(0o755)
    assert visible_gpus({}, root) == ["0", "1"]
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "1,2"}, root) == ["1"]
    assert visible_gpus({}, make(tmp_path / "other", {"dev/dxg": ""})) == []


@pytest.mark.parametrize(
    ("env", "files", "lists"),
    [
        ({}, FOUR_CARDS, {"CUDA": "2,1"}),
        ({}, {}, {"CUDA": "2,1"}),
        ({"CUDA_VISIBLE_DEVICES": "3,GPU-a,0"}, FOUR_CARDS, {"CUDA": "0,GPU-a"}),
        ({"HIP_VISIBLE_DEVICES": "4,5,6"}, {"dev/kfd": ""}, {"CUDA": "6,5", "HIP": "6,5"}),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6"}, {"dev/kfd": ""}, {"CUDA": "2,1", "HIP": "2,1"}),
    ],
)
def test_chosen_gpus_count_within_the_visible(tmp_path, env, files, lists):
    wanted = {f"{name}_VISIBLE_DEVICES": ids for name, ids in lists.items()}
    assert narrowed(env, [2, 1], make(tmp_path, files)) == wanted


@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": ""}, {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4"}])
def test_a_chosen_gpu_must_be_there(tmp_path, env):
    with pytest.raises(LookupError, match="names GPU 4"):
        narrowed(env, [0, 4], make(tmp_path, FOUR_CARDS))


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
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "0,1"}, root) == ["0"]
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "0", "HIP_VISIBLE_DEVICES": "1"}, root) == []


def test_it_imports_nothing_slow():
    # Run as a file and without site, so that only its own imports count.
    code = "import sys; exec(open(sys.argv[1]).read()); print(*sys.modules)"
    argv = [sys.executable, "-ISc", code, visible_gpus.__code__.co_filename]
    modules = subprocess.check_output(argv, text=True, timeout=60).split()
    assert not {"dataclasses", "subprocess", "re", "typing"} & set(modules)
