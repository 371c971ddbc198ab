"""How alike two unrelated clean images get by chance."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_QUANTILES = (0.6, 0.95)
_CAUTION = 0.75
"""The tail is followed far past the pairs that were seen, so it is taken to fall more slowly."""


@dataclass(frozen=True)
class Likeness:
    """The share of pairs within a distance falls as a power of that distance.

    The distance is one minus the similarity. `share` of all pairs are within `distance`.
    """

    distance: float
    share: float
    power: float

    @staticmethod
    def of(nearest: NDArray[np.floating], others: int) -> Likeness:
        """From each image's highest similarity to one of so many `others`."""
        far, near = _distances(np.quantile(nearest, _QUANTILES))
        many, few = -np.log(_QUANTILES) / max(others, 1)
        power = np.log(many / few) / max(np.log(far / near), 0.05)
        return Likeness(float(near), float(few), _CAUTION * float(power))

    def chance(self, similarity: NDArray[np.floating]) -> NDArray[np.float64]:
        """That one unrelated image is at least so similar. It is a bound only where it is small."""
        return np.minimum(self.share * (_distances(similarity) / self.distance) ** self.power, 1)


def _distances(similarity: NDArray[np.floating]) -> NDArray[np.float64]:
    return np.maximum(1 - similarity.astype(np.float64), 1e-5)
