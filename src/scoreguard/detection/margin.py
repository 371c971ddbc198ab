"""The baseline of Kwon et al. (2021): a threshold on the gap between the two largest scores."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.scores import Array
from scoreguard.detection.svm import Floats


@dataclass(frozen=True)
class Stump:
    """Positive on the adversarial side of `threshold`, which is below it if `sign` is -1."""

    threshold: float
    sign: float

    def __call__(self, features: Array) -> Array:
        return self.sign * (features[:, 0] - self.threshold)


def fit_stump(margins: Floats, adversarial: NDArray[np.bool_], weights: Floats) -> Stump:
    """The split with the least Gini impurity, halfway between its two neighbours."""
    order = np.argsort(margins)
    margins = margins[order]
    if margins[0] == margins[-1]:
        return Stump(float(margins[0]), -1.0)
    total, attacked = np.cumsum(weights[order]), np.cumsum((weights * adversarial)[order])
    below, above = total[:-1], total[-1] - total[:-1]
    share_below, share_above = attacked[:-1] / below, (attacked[-1] - attacked[:-1]) / above
    impurity = below * share_below * (1 - share_below) + above * share_above * (1 - share_above)
    split = np.argmin(np.where(margins[1:] > margins[:-1], impurity, np.inf))
    sign = -1.0 if share_below[split] >= share_above[split] else 1.0
    return Stump(float(margins[split : split + 2].mean()), sign)
