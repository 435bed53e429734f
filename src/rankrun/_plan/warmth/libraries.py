"""What is known about libraries without reading them."""

import sys

from rankrun._environ.job_variables import is_rank_variable


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their import is slow, and the same on every rank. The template checks that as it goes.
PRELOADABLE = _words("torch numpy transformers accelerate")
# These seed generators, read the command line or start TensorFlow.
_NEVER_PRELOADED = _words("_internal tensorboard __main__")

# Each rank imports these for itself (Lightning reads RANK as it does), and they import torch first.
IMPLY_TORCH = _words(
    """
    apex captum deepspeed diffusers fairscale ignite kornia lightning lightning_fabric monai open_clip peft
    pytorch_lightning sentence_transformers tensordict timm torch_geometric torchaudio torchdata torchinfo
    torchmetrics torchrl torchtext torchvision trl
    """
)

# For these values of --framework, rankrun.init() starts torch's group.
OF_TORCH = _words("torch deepspeed")

# Importing them changes nothing that a preloadable library looks at.
_INERT = _words(
    """
    PIL _pytest absl albumentations attr attrs boto3 click cloudpickle colorama cv2 datasets dill dotenv
    einops evaluate filelock fire fsspec h5py huggingface_hub hydra imageio jinja2 joblib jsonargparse
    librosa lmdb loguru matplotlib ml_collections mlflow mpi4py msgpack networkx nibabel nltk omegaconf
    orjson packaging pandas polars psutil pyarrow pydantic pytest rankrun regex requests rich ruamel
    safetensors scipy seaborn sentencepiece setproctitle six skimage sklearn soundfile sympy tabulate
    tensorboard tensorboardX termcolor tiktoken tokenizers toml tomli tqdm typer typing_extensions tyro
    addict aiohttp bs4 certifi dateutil easydict ftfy httpx lxml natsort pycocotools pytz urllib3 zmq
    opt_einsum optree pynvml triton ujson wandb webdataset yacs yaml
    """
)

# They set variables or patch Python as they load, or insist on coming before torch.
MUST_COME_FIRST = _words("comet_ml eventlet gevent isaacgym jax keras mkl paddle tensorflow unsloth vllm")

# Names whose use makes torch import torch._dynamo.
NEED_DYNAMO = _words(
    """
    optim DistributedDataParallel fsdp _dynamo _inductor Trainer Seq2SeqTrainer Fabric LightningCLI
    """
)

# Read when they are used, if at all, and not by an import.
_READ_LATE = tuple(
    _words(
        """
        GLOO_ NCCL_ CUBLAS_WORKSPACE_CONFIG PYTHONHASHSEED TOKENIZERS_PARALLELISM
        WANDB_API_KEY WANDB_ENTITY WANDB_NAME WANDB_PROJECT
        """
    )
)
_READ_BY_DYNAMO = tuple(
    _words(
        """
        TORCH PYTORCH TRITON INDUCTOR AOT PT2 SYMPY MPMATH CXX CUTLASS CUTEDSL FX KINETO NPY NUMPY OMP MKL
        CUDA TMP TEMP USER LOGNAME LNAME HOME CI DUMP_AOTI ENABLE_ FAKE_ALLOW LOG_AUTOTUNE LOG_TLPARSE
        PARTITIONER SAGE_ROOT UNSAFE_SKIP PYTHONUSERBASE _PYTHON
        """
    )
)


def is_known(package: str) -> bool:
    tables = (sys.stdlib_module_names, PRELOADABLE, IMPLY_TORCH, _INERT, MUST_COME_FIRST)
    return any(package in table for table in tables)


def may_preload(step: str) -> bool:
    parts = step.replace(":", ".").split(".")
    return parts[0] in PRELOADABLE and _NEVER_PRELOADED.isdisjoint(parts)


def needs_dynamo(dotted: str) -> bool:
    package, *parts = dotted.split(".")
    of_torch = package in PRELOADABLE or package in IMPLY_TORCH
    return of_torch and (dotted == "torch.compile" or not NEED_DYNAMO.isdisjoint(parts))


def imports_may_read(variable: str) -> bool:
    return not is_rank_variable(variable) and not variable.startswith(_READ_LATE)


def dynamo_may_read(variable: str) -> bool:
    return imports_may_read(variable) and variable.startswith(_READ_BY_DYNAMO)
