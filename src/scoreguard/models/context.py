"""Choosing a device, and running unaffected by the caller's PyTorch modes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from scoreguard.errors import InputError, describe


def choose_device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name!r} is not available ({describe(error)})") from error


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )


@contextmanager
def neutral() -> Iterator[None]:
    """Leave the caller's inference mode, autocast and default device. Also a decorator."""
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
        if torch.cuda.is_available():
            # TensorFloat-32 keeps ten bits, too few to place an image beside a decision boundary.
            convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
            stack.callback(setattr, convolutions, "fp32_precision", convolutions.fp32_precision)
            convolutions.fp32_precision = "ieee"
        yield
