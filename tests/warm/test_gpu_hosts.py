"""On a host with GPUs, libraries are shared and yet each rank starts the driver itself.

No GPU is used. A stand-in for the driver has two devices, holds a file and a thread once it has started, and
fails in a fork. A stand-in for torch's CUDA build asks it; the code that asks NVML is torch's own.
"""

import shutil
import subprocess

import pytest
from support.nccl_jobs import is_a_cuda_build

pytestmark = [pytest.mark.torch, pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")]

DRIVER_STAND_IN = r"""
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pid_t starter;

static void *idle(void *nothing) {
    for (;;) pause();
}

/* Returns whether this process may use the driver, which it may not if it is a fork of one that did. */
static int start(void) {
    if (!starter) {
        pthread_t thread;
        if (open(getenv("STAND_IN_DEVICE"), O_RDWR | O_CLOEXEC) < 0) return 0;
        pthread_create(&thread, NULL, idle, NULL);
        starter = getpid();
        FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
        fprintf(log, "%d\n", starter);
        fclose(log);
    }
    return starter == getpid();
}

#ifdef NVML
int nvmlInit(void) { return start() ? 0 : 1; /* NVML_ERROR_UNINITIALIZED */ }
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return starter == getpid() ? 0 : 1;
}
#else
static int visible = -1;

int cuInit(unsigned flags) {
    if (!start()) return 3; /* CUDA_ERROR_NOT_INITIALIZED */
    if (visible < 0) { /* the list is read only once */
        const char *list = getenv("CUDA_VISIBLE_DEVICES");
        visible = !list || strchr(list, ',') ? 2 : *list != 0;
    }
    return visible ? 0 : 100; /* CUDA_ERROR_NO_DEVICE */
}
int cuDeviceGetCount(int *count) {
    *count = visible;
    return starter == getpid() ? 0 : 3;
}
#endif
"""
CUDA_BUILD_STAND_IN = """
    import ctypes, importlib.util, os, torch

    PID, driver = os.getpid(), ctypes.CDLL("libcuda.so.1")

    def count():
        found = ctypes.c_int()
        return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found)) else found.value

    torch._C._cuda_getDeviceCount = count
    importlib.util.find_spec("triton")  # torch goes on importing after it has loaded torch.cuda
"""
ASKS = "import os, torch\nPID, FOUND = os.getpid(), (torch.cuda.is_available(), torch.cuda.device_count())\n"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if is_a_cuda_build():
        pytest.skip("a CUDA build asks the driver through its own runtime, and not through the stand-in")
    folder = tmp_path_factory.mktemp("driver")
    (folder / "driver.c").write_text(DRIVER_STAND_IN)
    (folder / "device").touch()
    for name, flags in (("libcuda.so.1", []), ("libnvidia-ml.so.1", ["-DNVML"])):
        build = ["cc", "-shared", "-fPIC", "-pthread", *flags, "-o", name, "driver.c"]
        subprocess.run(build, cwd=folder, check=True, timeout=60)
    return folder


@pytest.fixture
def run(cli, driver, tmp_path, state):
    """Runs a script on a stand-in host. Keywords are installed libraries, with their code."""
    variables = {
        "LD_LIBRARY_PATH": str(driver),
        "PYTHONPATH": str(tmp_path / "site-packages"),
        "STAND_IN_DEVICE": str(driver / "device"),
        "STAND_IN_LOG": str(tmp_path / "starters"),
        "CUDA_VISIBLE_DEVICES": None,
    }

    def run(script, *options, **libraries):
        for name, code in {"cuda_build": CUDA_BUILD_STAND_IN, **libraries}.items():
            cli.write(code, f"site-packages/{name}.py")
        return cli.run("-n", 2, "--log-dir", "logs", *options, cli.write(script), env=variables).ok()

    return run


def test_a_library_that_asks_for_gpus_is_shared_and_the_template_starts_no_driver(run, tmp_path):
    script = """
        import os, cuda_build, asks
        print(asks.PID, asks.PID != os.getpid(), *asks.FOUND, cuda_build.driver.cuInit(0))
    """
    lines = run(script, asks=ASKS).lines
    template = lines[0].split()[0]
    assert lines == [f"{template} True True 2 0"] * 2
    assert template not in (tmp_path / "starters").read_text().split()


def test_a_library_that_asks_sees_the_gpus_of_its_own_rank(run):
    script = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ["0,1", ""][int(os.environ["RANK"])]
        import cuda_build, asks
        print(os.environ["RANK"], *asks.FOUND)
    """
    assert run(script, asks=ASKS).lines == ["0 True 2", "1 False 0"]


def test_a_library_that_starts_the_driver_is_left_to_the_ranks_with_a_reason(run, cli):
    starts = """
        import os, time, cuda_build
        PID, STATUS = os.getpid(), cuda_build.driver.cuInit(0)
        began = time.thread_time()
        while time.thread_time() < began + 0.1:  # a cheap import is not worth a mention
            pass
    """
    script = """
        import os, cuda_build, starts
        print(cuda_build.PID != os.getpid(), starts.PID != os.getpid(), starts.STATUS)
    """
    assert run(script, starts=starts).lines == ["True False 0"] * 2
    assert "starts keeps" in cli.report()["start"]["why"]


def test_a_wrong_guess_of_the_compiler_is_undone(run, cli):
    script = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if "--verbose" in open("options").read():
            os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        torch.compile(model, backend="aot_eager")(torch.ones(2)).sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        import torch._inductor.decomposition  # which gives one of aten's operators a Python kernel
        print(torch._dynamo.config.verbose, model.module.bias.tolist())
        dist.destroy_process_group()
    """
    cli.write("", "options")
    plain = run(script).stdout
    cli.write("--verbose", "options")
    assert run(script).stdout == plain.replace("False", "True") != plain
    assert "changes TORCHDYNAMO_VERBOSE" in cli.report()["start"]["why"]
