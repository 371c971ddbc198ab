"""One pass over the clean images, which finds what would spoil a run before any attack starts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from scoreguard.attacks.driver import Sample
from scoreguard.data.decode import Pixels
from scoreguard.data.image_set import ImageSet, Label
from scoreguard.data.labels import ClassNames, class_indices
from scoreguard.errors import InputError
from scoreguard.models.runner import Runner
from scoreguard.terminal import progress

TRAINING_SET = (
    "These images look like the classifier's training set ({reason}). It is surer of those than "
    "of new images, so expect several times more false alarms in use than stated here. "
    "Run `scoreguard calibrate` on images that it has not seen."
)


@dataclass(frozen=True)
class Survey:
    """One row for each distinct, readable image."""

    images: ImageSet
    rows: NDArray[np.int64]
    """Positions in `images`, which the score table calls `source`."""
    digests: NDArray[np.uint64]
    thumbnails: NDArray[np.float32]
    labels: NDArray[np.int64]
    predicted: NDArray[np.int64]
    margins: NDArray[np.float32]
    has_label: NDArray[np.bool_]
    notices: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_labelled(self) -> bool:
        return bool(self.has_label.any())

    @property
    def correct(self) -> NDArray[np.bool_]:
        return self.labels == self.predicted

    @property
    def accuracy(self) -> float | None:
        return float(self.correct.mean()) if self.is_labelled else None

    def sample(self, runner: Runner, chosen: NDArray[np.int64]) -> Sample:
        pixels = self.images.read(self.rows[chosen], runner.frame).pixels
        return Sample.of(runner, torch.from_numpy(pixels), torch.from_numpy(self.labels[chosen]))

    def balanced(
        self, usable: NDArray[np.bool_], rare: Sequence[int], seed: int
    ) -> NDArray[np.int64]:
        """The `usable` rows at random, with rare and other images in turn while both last."""
        order = np.random.default_rng(seed).permutation(len(self))
        order = order[usable[order]]
        is_rare = np.isin(self.labels[order], rare)
        turn = np.where(is_rare, np.cumsum(is_rare), np.cumsum(~is_rare))
        return order[np.argsort(turn, kind="stable")]

    def without(self, digests: NDArray[np.uint64], why: str) -> "Survey":
        kept = ~np.isin(self.digests, digests)
        if kept.all():
            return self
        if not kept.any():
            raise InputError(f"all of these images {why}; use new ones")
        arrays: dict[str, Any] = {
            k: v[kept] for k, v in vars(self).items() if isinstance(v, np.ndarray)
        }
        return replace(
            self, **arrays, notices=(*self.notices, f"Left out {(~kept).sum()} images that {why}.")
        )


def survey(
    images: ImageSet,
    runner: Runner,
    class_names: ClassNames,
    *,
    use_labels: bool = True,
    show: bool = True,
) -> Survey:
    digests = np.zeros(len(images), dtype=np.uint64)
    thumbnails = np.zeros((len(images), 64 * runner.frame.channels), dtype=np.float32)
    predicted, margins = (
        np.zeros(len(images), dtype=np.int64),
        np.zeros(len(images), dtype=np.float32),
    )
    labels: list[Label] = []
    failures: dict[int, str] = {}
    with progress("Reading images", len(images), show=show) as advance:
        for batch in images.batches(runner.frame, runner.batch_size):
            pixels = torch.from_numpy(batch.pixels).nan_to_num(0, 0, 0)
            logits = runner.scores(pixels.to(runner.device)).cpu()
            top = logits.topk(2).values
            digests[batch.indices] = [_digest(image) for image in pixels.numpy()]
            thumbnails[batch.indices] = F.adaptive_avg_pool2d(pixels, 8).flatten(1).numpy()
            predicted[batch.indices] = logits.argmax(dim=1).numpy()
            margins[batch.indices] = (top[:, 0] - top[:, 1]).numpy()
            labels += batch.labels
            for index, error, finite in zip(
                batch.indices.tolist(),
                batch.errors,
                logits.isfinite().all(dim=1).tolist(),
                strict=True,
            ):
                if error or not finite:
                    failures[index] = (
                        f"{images.name(index)}: {error or 'its scores are not finite'}"
                    )
            advance(len(pixels))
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
    given = [labels[row] if use_labels else None for row in rows]
    indices = class_indices(given, predicted[rows], runner.classes, images.class_names, class_names)
    has_label = np.array([label is not None for label in given])
    columns = digests[rows], thumbnails[rows], indices, predicted[rows], margins[rows]
    return Survey(images, rows, *columns, has_label, tuple(notices))


def survey_clean(
    images: ImageSet,
    runner: Runner,
    class_names: ClassNames,
    *,
    use_labels: bool = True,
    show: bool = True,
) -> Survey:
    """A survey that also checks the model against the labels."""
    seen = survey(images, runner, class_names, use_labels=use_labels, show=show)
    accuracy, chance = seen.accuracy, 1 / runner.classes
    near_chance = min(chance + 0.2 * (1 - chance), 20 * chance)
    if (
        accuracy is not None
        and len(seen) >= 20
        and (accuracy < near_chance or _has_swapped_classes(seen))
    ):
        raise InputError(
            f"the model's accuracy on these images is {accuracy:.1%} (chance is {chance:.1%}), "
            "or whole classes are swapped. Likely causes: the class order is not the model's "
            "(--class-names, or --no-labels), missing normalisation (--mean, --std), the wrong "
            "input size (--size), a model that takes 0-255, BGR or a resize of its own "
            "(--preprocess), or untrained weights (--weights)"
        )
    if images.split in ("train", "training"):
        reason = "they come from a split named 'train'"
    elif accuracy is not None and len(seen) >= 100 and _balanced_accuracy(seen) >= 0.995:
        reason = f"its accuracy on them is {accuracy:.1%}"
    else:
        return seen
    return replace(seen, notices=(TRAINING_SET.format(reason=reason), *seen.notices))


def _balanced_accuracy(seen: Survey) -> float:
    """Plain accuracy is high on any images if one class holds nearly all of them."""
    _, classes, counts = np.unique(seen.labels, return_inverse=True, return_counts=True)
    return float(np.average(seen.correct, weights=1 / counts[classes]))


def _has_swapped_classes(seen: Survey) -> bool:
    """Whether some classes are mostly taken for one another, in a closed ring."""
    taken_for = {}
    for label in np.flatnonzero(np.bincount(seen.labels) >= 10):
        votes = np.bincount(seen.predicted[seen.labels == label])
        if votes.argmax() != label and votes.max() > 0.6 * votes.sum():
            taken_for[int(label)] = int(votes.argmax())
    return bool(taken_for) and set(taken_for) == set(taken_for.values())


def _digest(image: Pixels) -> int:
    levels = np.rint(image * 255).astype(np.uint8)
    return int.from_bytes(hashlib.blake2b(levels.tobytes(), digest_size=8).digest(), "little")
