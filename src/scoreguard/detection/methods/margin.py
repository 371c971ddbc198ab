"""The baseline of Kwon et al. (2021): a threshold on the gap between the two largest scores."""

from dataclasses import dataclass

from array_api_compat import array_namespace

from scoreguard.detection.methods.base import Method
from scoreguard.detection.methods.views import top_three
from scoreguard.scores.kinds import Array


@dataclass(frozen=True)
class Gap:
    def __call__(self, logits: Array) -> Array:
        xp, own = array_namespace(logits), logits[:, :1]
        first, second, _ = top_three(own)
        return xp.sum(own * first, axis=2) - xp.sum(own * second, axis=2)


class Margin(Method):
    name, features = "margin", Gap
