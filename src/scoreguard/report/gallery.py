"""Sample attacks as embedded pictures."""

import base64

import numpy as np

from scoreguard.evaluation.metrics import Example
from scoreguard.images.decode import encode


def pictures(example: Example) -> list[str]:
    """The original, the perturbation at full contrast around grey, and the attacked image."""
    change = example.attacked - example.original
    contrast = (0.5 + change / (2 * max(float(np.abs(change).max()), 1e-9))).astype(np.float32)
    shown = (
        each[: 3 if len(each) >= 3 else 1]
        for each in (example.original, contrast, example.attacked)
    )
    return [data_uri(encode(pixels), "image/png") for pixels in shown]


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
