"""What a detection method is: its features, its rule, and the views that it can use."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.stump import Stump, fit_stump
from scoreguard.detection.svm import Rows, Tuning
from scoreguard.detection.training import in_blocks, usable_rows, weighted_rows
from scoreguard.errors import InputError
from scoreguard.scores.kinds import Array
from scoreguard.scores.table import ScoreTable

Fitted = Callable[[Array], Array]
"""A dataclass of arrays and floats, which is all that the detector file stores."""
METHODS: dict[str, Method] = {}


class Method:
    """A way to tell attacked scores from clean ones. Defining a subclass registers its `name`.

    `features` is a dataclass that maps logits shaped (N, 1 + views, classes) to (N, features), and
    `rule` one that maps those to a suspicion score. The default rule thresholds the first feature.
    Written against the Array API, both also give gradients to the audit and export to ONNX.

    >>> @dataclass
    ... class TopScore:
    ...     def __call__(self, logits):
    ...         return array_namespace(logits).max(logits[:, 0], axis=1, keepdims=True)
    >>> class Confidence(scoreguard.Method):
    ...     name, features = "confidence", TopScore
    >>> scoreguard.Detector.fit(clean_scores, attacked_scores, method="confidence").method
    'confidence'
    """

    name: ClassVar[str]
    features: ClassVar[Any]
    rule: ClassVar[Any] = Stump
    views: ClassVar[tuple[str, ...]] = ()
    """The library's views that it chooses among. With none, it reads the image alone."""
    is_raw: ClassVar[bool] = False
    """Whether its features are the logits themselves, offset and all."""
    learns_harmless: ClassVar[bool] = False
    """Whether noisy, compressed and resized copies are fitted as clean."""
    takes_gates: ClassVar[bool] = False
    """Whether gates that read the pixels join it. A published method stays as it was published."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        if cls.name in METHODS and type(METHODS[cls.name]).__name__ != cls.__name__:
            raise InputError(f"there is a method named {cls.name!r} already")
        METHODS[cls.name] = cls()

    def candidates(self, channels: int, has_rare: bool) -> list[str]:
        return list(self.views)

    def choose_views(self, table: ScoreTable, most: int, seed: int) -> list[int]:
        """The positions of up to `most` of the table's views, best first."""
        return list(range(min(most, table.logits.shape[1] - 1)))

    def fit_features(self, logits: NDArray[Any], clean: NDArray[np.bool_]) -> Fitted:
        return self.features()

    def fit_rule(self, rows: Rows, tuning: Tuning) -> Fitted:
        return fit_stump(rows)

    def rows(self, table: ScoreTable, seed: int) -> tuple[Fitted, Rows]:
        width = table.logits.shape[2] if self.is_raw else 1
        table = usable_rows(table, self.learns_harmless, width, seed)
        features = self.fit_features(table.logits, table.is_clean)
        return features, weighted_rows(table, in_blocks(features, table.logits))

    def train(self, table: ScoreTable, tuning: Tuning) -> tuple[Fitted, Fitted]:
        features, rows = self.rows(table, tuning.seed)
        return features, self.fit_rule(rows, tuning)


def method_for(method: str | Method | type[Method]) -> Method:
    name = getattr(method, "name", method)
    if name not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {name!r}")
    return METHODS[str(name)]
