"""Settings of the process and the device that only change how fast the model runs."""

import ctypes
import os
import platform
from pathlib import Path

import torch

from .errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have malloc reuse large blocks, rather than unmap them and fault them in again each step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def fast_half(device: torch.device | str) -> torch.dtype | None:
    """The 16-bit type to compute in on this device. None where float32 is faster."""
    if torch.device(device).type == "cpu":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


CPU_BUILD_MESSAGE = (
    "this machine has an NVIDIA GPU, but torch is a CPU build: install a CUDA build, as with "
    "`make env BUILD=cuda`, or train on the CPU with"
)


def has_gpu_without_cuda_build() -> bool:
    """Whether an NVIDIA GPU is visible to this process, and this build of torch cannot use it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not (torch.backends.cuda.is_built() or is_hidden) and any(
        Path("/dev").glob("nvidia[0-9]*")
    )


def choose_device(name: str | None) -> torch.device:
    """The device of this name or, for none, a GPU if there is one."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name and name not in devices:
        raise UserError(f"no device {name}: this machine has {', '.join(devices)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))
