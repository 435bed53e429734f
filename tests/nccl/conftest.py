from support.nccl_jobs import nccl

__all__ = ["nccl"]
