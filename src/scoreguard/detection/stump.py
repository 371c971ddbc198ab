"""A threshold on one feature."""

from dataclasses import dataclass

from scoreguard.detection.svm import Rows
from scoreguard.scores.kinds import Array


@dataclass(frozen=True)
class Stump:
    """Positive on the adversarial side of `threshold`, which is below it if `sign` is -1."""

    threshold: float
    sign: float

    def __call__(self, features: Array) -> Array:
        return self.sign * (features[:, 0] - self.threshold)


def fit_stump(rows: Rows) -> Stump:
    """The split of the first feature with the least Gini impurity."""
    from sklearn.tree import DecisionTreeClassifier

    tree = (
        DecisionTreeClassifier(max_depth=1)
        .fit(rows.features[:, :1], rows.adversarial, rows.weights)
        .tree_
    )
    if tree.node_count == 1:
        return Stump(float(rows.features[0, 0]), -1.0)
    below, above = tree.value[1:, 0, 1]
    return Stump(float(tree.threshold[0]), -1.0 if below >= above else 1.0)
