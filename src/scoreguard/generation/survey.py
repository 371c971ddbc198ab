"""One pass over the clean images, which finds what would spoil a run before any attack starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from scoreguard.attacks.sample import Sample
from scoreguard.detection.likeness import Likeness
from scoreguard.errors import InputError
from scoreguard.generation.settings import Settings
from scoreguard.images.decoded import Decoded
from scoreguard.images.image_set import ImageSet, Label
from scoreguard.images.labels import ClassNames, class_indices
from scoreguard.images.signatures import miniatures, nearest_others
from scoreguard.images.sources import open_images
from scoreguard.models.classifier import Classifier
from scoreguard.models.opinions import opinions
from scoreguard.models.runner import Runner
from scoreguard.scores.protection import Protect, protected_classes
from scoreguard.terminal import notify

_LIKENESS_IMAGES = 1000
TRAINING_SET = (
    "These images look like the classifier's training set ({reason}). It is surer of those than "
    "of new images, so expect several times more false alarms in use than stated here. "
    "Run `scoreguard calibrate` on images that it has not seen."
)


@dataclass(frozen=True)
class Survey:
    """One row for each distinct, readable image."""

    images: ImageSet
    decoded: Decoded
    classifier: Classifier
    runner: Runner
    class_names: list[str] | None
    rows: NDArray[np.int64]
    """Positions in `images`, which the score table calls `source`."""
    digests: NDArray[np.uint64]
    thumbnails: NDArray[np.float32]
    labels: NDArray[np.int64]
    logits: NDArray[np.float32]
    predicted: NDArray[np.int64]
    has_label: NDArray[np.bool_]
    notices: tuple[str, ...]
    used: bytes = b""
    """The digests of images that went into making the detector, and are left out."""
    protected: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_labelled(self) -> bool:
        return bool(self.has_label.any())

    @property
    def correct(self) -> NDArray[np.bool_]:
        return self.labels == self.predicted

    @property
    def is_target(self) -> NDArray[np.bool_]:
        """Whether an attacker wants to get out of each image's class."""
        return np.isin(self.labels, self.protected) | (not self.protected)

    @property
    def accuracy(self) -> float | None:
        return float(self.correct.mean()) if self.is_labelled else None

    def sample(self, chosen: NDArray[np.int64]) -> Sample:
        if not len(chosen):
            raise InputError(
                "the model classifies none of these images correctly, so none can be attacked"
            )
        columns = self.decoded[self.rows[chosen]], self.labels[chosen], self.logits[chosen]
        return Sample(self.runner, *map(torch.from_numpy, columns))

    def likeness(self) -> Likeness:
        """How alike these images are, from a sample of them."""
        most = _LIKENESS_IMAGES if self.runner.frame.is_small else _LIKENESS_IMAGES // 2
        rng = np.random.default_rng(0)
        rows = np.sort(rng.permutation(self.rows)[:most])
        parts = np.split(rows, range(32, len(rows), 32))
        small = np.concatenate([miniatures(self.decoded[part]) for part in parts])
        return Likeness.of(nearest_others(small[rng.permutation(len(small))]), len(small) - 1)

    def balanced(
        self, usable: NDArray[np.bool_], rare: Sequence[int], seed: int
    ) -> NDArray[np.int64]:
        """The `usable` rows at random, with rare and other images in turn while both last."""
        order = np.random.default_rng(seed).permutation(len(self))
        order = order[usable[order]]
        is_rare = np.isin(self.labels[order], rare)
        turn = np.where(is_rare, np.cumsum(is_rare), np.cumsum(~is_rare))
        return order[np.argsort(turn, kind="stable")]

    def protecting(self, protect: Protect) -> Survey:
        known = self.class_names, self.runner.classes, self.labels[self.correct]
        return replace(self, protected=tuple(protected_classes(protect, *known)))

    def require_targets(self) -> None:
        if self.protected and not (self.is_target & self.correct).any():
            raise InputError(
                "too few images of a protected class: the model gets none of them right, "
                "so none can be attacked"
            )

    def without(self, used: bytes) -> Survey:
        kept = ~np.isin(self.digests, np.frombuffer(used, np.uint64))
        why = "went into making the detector"
        if kept.all():
            return replace(self, used=used)
        if not kept.any():
            raise InputError(f"all of these images {why}; use new ones")
        notice = f"Left out {(~kept).sum()} images that {why}."
        return replace(self.select(kept), notices=(*self.notices, notice), used=used)

    def select(self, kept: NDArray[Any]) -> Survey:
        arrays: Any = {k: v[kept] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)


def open_clean(images: Any, labels: Any, channels: int | None, settings: Settings) -> ImageSet:
    return open_images(images, labels, channels=channels).sample(settings.limit, settings.seed)


def survey_images(
    images: ImageSet,
    classifier: Classifier,
    runner: Runner,
    settings: Settings,
    class_names: ClassNames = None,
) -> Survey:
    class_names = class_names or runner.class_names
    digests = np.zeros(len(images), dtype=np.uint64)
    thumbnails = np.zeros((len(images), 64 * runner.frame.channels), dtype=np.float32)
    scores = np.zeros((len(images), runner.classes), dtype=np.float32)
    decoded = Decoded(images, runner.frame)
    labels: list[Label] = []
    failures: dict[int, str] = {}
    for batch, pixels, logits, failed in opinions(
        images, runner, "Reading images", settings.progress
    ):
        digests[batch.indices] = batch.digests()
        thumbnails[batch.indices] = F.adaptive_avg_pool2d(pixels, 8).flatten(1).numpy()
        scores[batch.indices] = logits.numpy()
        decoded.keep(batch)
        labels += batch.labels
        failures |= failed
    readable = np.setdiff1d(np.arange(len(images)), list(failures))
    if not len(readable):
        raise InputError(f"no image could be used; for one, {failures[0]}")
    rows = np.sort(readable[np.unique(digests[readable], return_index=True)[1]])
    notices = []
    if failures:
        notices.append(
            f"Left out {len(failures)} unusable images, such as {next(iter(failures.values()))}."
        )
    if len(rows) < len(readable):
        notices.append(f"Left out {len(readable) - len(rows)} exact duplicates.")
    given = [labels[row] if settings.use_labels else None for row in rows]
    predicted = (scores := scores[rows]).argmax(axis=1)
    indices = class_indices(given, predicted, runner.classes, images.class_names, class_names)
    has_label = np.array([label is not None for label in given])
    # The data's names stand in for the model's, unless they are numbers in the order of text.
    if (theirs := images.class_names) and has_label.any() and len(theirs) == runner.classes:
        class_names = class_names or (None if all(map(str.isdecimal, theirs)) else theirs)
    names = list(class_names) if class_names else None
    columns = rows, digests[rows], thumbnails[rows], indices, scores, predicted, has_label
    return Survey(images, decoded, classifier, runner, names, *columns, tuple(notices))


def survey_clean(
    images: ImageSet,
    classifier: Classifier,
    runner: Runner,
    settings: Settings,
    class_names: ClassNames = None,
    used: bytes = b"",
) -> Survey:
    """A checked survey, less the images whose digests are in `used`. It says what it noticed."""
    survey = _checked(survey_images(images, classifier, runner, settings, class_names))
    survey = survey.without(used)
    for notice in survey.notices:
        notify(notice)
    return survey


def _checked(survey: Survey) -> Survey:
    """Refuse a model that disagrees with the labels, and notice a training set."""
    accuracy, chance = survey.accuracy, 1 / survey.runner.classes
    near_chance = min(chance + 0.2 * (1 - chance), 20 * chance)
    if (
        accuracy is not None
        and len(survey) >= 20
        and (accuracy < near_chance or _has_swapped_classes(survey))
    ):
        raise InputError(
            f"the model's accuracy on these images is {accuracy:.1%} (chance is {chance:.1%}), "
            "or whole classes are swapped. Likely causes: the class order is not the model's "
            "(--class-names, or --no-labels), missing normalisation (--mean, --std), the wrong "
            "input size (--size), a model that takes 0-255, BGR or a resize of its own "
            "(--preprocess), or untrained weights (--weights)"
        )
    if survey.images.split in ("train", "training"):
        reason = "they come from a split named 'train'"
    elif accuracy is not None and len(survey) >= 100 and _balanced_accuracy(survey) >= 0.995:
        reason = f"its accuracy on them is {accuracy:.1%}"
    else:
        return survey
    return replace(survey, notices=(TRAINING_SET.format(reason=reason), *survey.notices))


def _balanced_accuracy(survey: Survey) -> float:
    """Plain accuracy is high on any images if one class holds nearly all of them."""
    _, classes, counts = np.unique(survey.labels, return_inverse=True, return_counts=True)
    return float(np.average(survey.correct, weights=1 / counts[classes]))


def _has_swapped_classes(survey: Survey) -> bool:
    """Whether some classes are mostly taken for one another, in a closed ring."""
    taken_for = {}
    for label in np.flatnonzero(np.bincount(survey.labels) >= 10):
        votes = np.bincount(survey.predicted[survey.labels == label])
        if votes.argmax() != label and votes.max() > 0.6 * votes.sum():
            taken_for[int(label)] = int(votes.argmax())
    return bool(taken_for) and set(taken_for) == set(taken_for.values())
