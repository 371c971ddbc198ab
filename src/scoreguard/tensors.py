"""NumPy at the boundary, without importing any tensor library."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.errors import InputError


def to_numpy(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        values = values.float() if "bfloat" in str(values.dtype) else values
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError(f"expected a rectangular array ({error})") from error
