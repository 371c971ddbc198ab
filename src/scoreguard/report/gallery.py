"""Sample attacks as embedded pictures."""

import base64
from dataclasses import dataclass

import numpy as np

from scoreguard.data.decode import Pixels, encode


@dataclass(frozen=True)
class Example:
    attack: str
    original: Pixels
    attacked: Pixels
    before: str
    after: str
    flagged: bool

    @property
    def largest_change(self) -> float:
        return float(np.abs(self.attacked - self.original).max())

    def pictures(self) -> list[str]:
        """The original, the perturbation at full contrast around grey, and the attacked image."""
        change = 0.5 + (self.attacked - self.original) / (2 * max(self.largest_change, 1e-9))
        shown = (
            pixels[: 3 if len(pixels) >= 3 else 1]
            for pixels in (self.original, change.astype(np.float32), self.attacked)
        )
        return [data_uri(encode(pixels), "image/png") for pixels in shown]


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
