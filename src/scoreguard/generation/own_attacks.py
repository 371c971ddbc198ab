"""Attacked images from another tool, traced back to the clean images that they came from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from scoreguard.generation.settings import Settings
from scoreguard.generation.survey import Survey, survey_images
from scoreguard.images.sources import open_images
from scoreguard.scores.table import CALIBRATION, ScoreTable

# In a thumbnail a perturbation all but cancels, and other images differ more than this. A strong
# perturbation is allowed more, as long as no second image comes close.
_SAME_PICTURE = 0.012


@dataclass(frozen=True)
class OwnAttacks:
    survey: Survey
    sources: NDArray[np.int64]
    labels: NDArray[np.int64]
    parts: NDArray[np.str_]
    success: NDArray[np.bool_]

    @property
    def notices(self) -> list[str]:
        unknown = int((self.labels < 0).sum())
        warning = (
            f"Success is unknown for {unknown} of your {len(self.labels)} attacked images, "
            "which have no label and no original among the clean images. They count as successful, "
            "so any that does not fool the model lowers the detection rate."
        )
        return [*self.survey.notices, *([warning] if unknown else [])]

    def annotate(self, table: ScoreTable, rows: NDArray[np.int64]) -> ScoreTable:
        unknown = np.full(len(table), np.nan, dtype=np.float32)
        success = self.success[np.searchsorted(self.survey.rows, rows)]
        return replace(table, success=success, l2=unknown, linf=unknown)


def read_own_attacks(
    images: Any, clean: Survey, parts: NDArray[np.str_], settings: Settings
) -> OwnAttacks:
    """An image whose original is among the clean ones shares its part and its label.

    Any other is judged by its own label, or else taken to be a successful attack.
    """
    from sklearn.neighbors import NearestNeighbors

    runner, names = clean.runner, clean.class_names
    opened = open_images(images, channels=runner.frame.channels)
    # Folders may be named after attacks, not classes.
    known = {*(clean.images.class_names or ()), *(names or ()), *map(str, range(runner.classes))}
    has_classes = set(opened.class_names or ()) <= known
    opened = replace(opened, class_names=clean.images.class_names or opened.class_names)
    settings = structs.replace(settings, use_labels=has_classes)
    own = survey_images(opened, clean.classifier, runner, settings, names)
    index = NearestNeighbors(n_neighbors=min(2, len(clean)), algorithm="brute")
    distances, neighbours = index.fit(clean.thumbnails).kneighbors(own.thumbnails)
    nearest, same = neighbours[:, 0], _SAME_PICTURE * np.sqrt(own.thumbnails.shape[1])
    traced = distances[:, 0] <= np.clip(distances[:, -1] * 2 / 3, same, 5 * same)
    labels = np.where(traced, clean.labels[nearest], np.where(own.has_label, own.labels, -1))
    elsewhere = np.random.default_rng(settings.seed).choice(parts[parts != CALIBRATION], len(own))
    return OwnAttacks(
        own,
        sources=np.where(traced, clean.rows[nearest], len(clean.images) + own.rows),
        labels=labels,
        parts=np.where(traced, parts[nearest], elsewhere),
        success=(own.predicted != labels) & (clean.correct[nearest] | ~traced),
    )
