"""Small fixed tensors, which are made and sent to a device once."""

from collections.abc import Callable, Hashable
from functools import lru_cache

import torch
from torch import Tensor


def constant(like: Tensor, make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    """`make(*arguments)`, of the type and on the device of `like`. It must not be changed."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:  # A tracer's holds no data.
        return make(*arguments).to(like)
    return _kept(make, arguments, like.dtype, like.device)


@lru_cache(64)
def _kept(
    make: Callable[..., Tensor],
    arguments: tuple[Hashable, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    with torch.inference_mode(False):
        return make(*arguments).to(device, dtype)
