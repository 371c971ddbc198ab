"""Choosing a device, and running unaffected by the caller's PyTorch modes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from scoreguard.errors import InputError, describe

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def choose_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name!r} is not available ({describe(error)})") from error


def batch_pixels(device: torch.device) -> int:
    """How many pixels keep a device busy. A ResNet-50's gradient takes 2 kB for each."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 2**13
    return 2**17 if device.type == "cpu" else 2**21


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


@contextmanager
def kept_memory() -> Iterator[None]:
    """Stop glibc from handing freed tensors back to the system, only to fault them in again at the
    next step. Afterwards its thresholds are the highest that it would reach by itself."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    for size in (2**25, 2**30):  # An older glibc refuses the second.
        mallopt(_MMAP_THRESHOLD, size)
    mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**26)


@contextmanager
def neutral() -> Iterator[None]:
    """Leave the caller's inference mode, autocast, precision and device. Also a decorator."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        _use_whole_float32(stack)
        if torch.cuda.is_available():  # So that a seed gives one result, and a run can resume.
            for flag, value in (("deterministic", True), ("benchmark", False)):
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
                setattr(cudnn, flag, value)
        yield


def _use_whole_float32(stack: ExitStack) -> None:
    """TensorFloat-32 keeps ten bits, too few to place an image beside a decision boundary.

    PyTorch has an old and a new set of flags for this. Reading an old one raises unless the two
    agree, and `torch.export` does read them, so both sets are changed together.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    on_gpu = [cudnn.conv, cudnn.rnn, backends.cuda.matmul]
    operations = [mkldnn.conv, mkldnn.rnn, mkldnn.matmul]
    operations += on_gpu if torch.cuda.is_available() else []
    if all(each.fp32_precision in ("ieee", "none") for each in operations):
        return
    old_cudnn = _read(lambda: cudnn.allow_tf32, True)
    old_matmul = _read(torch.get_float32_matmul_precision, "highest")
    # A flag that is "none" reads as its parent, so parents are cleared first and restored last.
    for owner in (backends, cudnn, *dict.fromkeys([*operations, *on_gpu])):
        stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        owner.fp32_precision = "none"
    stack.callback(setattr, cudnn, "allow_tf32", old_cudnn)
    stack.callback(torch.set_float32_matmul_precision, old_matmul)
    cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for owner in operations:
        owner.fp32_precision = "ieee"


def _read(flag: Any, default: Any) -> Any:
    try:
        return flag()
    except RuntimeError:  # The caller has set only the new flags.
        return default
