"""A detector joined to its classifier, which checks images."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from scoreguard.data.decode import Pixels
from scoreguard.data.image_set import ImageSet, Indices
from scoreguard.data.sources import open_everything, open_images
from scoreguard.detection.detector import Detector
from scoreguard.detection.splits import CALIBRATION, FIT
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import DetectorFileError, InputError
from scoreguard.files import PathLike
from scoreguard.models.classifier import Classifier, as_classifier
from scoreguard.models.context import neutral
from scoreguard.models.runner import Runner
from scoreguard.pipeline.attachment import attach
from scoreguard.pipeline.rereading import FileCheck, flawed_scores
from scoreguard.pipeline.shards import view_logits
from scoreguard.pipeline.survey import Survey, survey_clean
from scoreguard.terminal import PassedOver, notify
from scoreguard.views import LIBRARY


@dataclass(frozen=True, eq=False)
class Guard:
    detector: Detector
    classifier: Classifier = field(repr=False)
    runner: Runner = field(repr=False)
    metrics: dict[str, Any] | None = field(default=None, repr=False)
    """What `fit` measured, as in metrics.json. None for a guard that was loaded from a file."""

    @staticmethod
    def attach(detector: Detector, model: Any) -> "Guard":
        """Join a detector to `model`, with the saved preprocessing, if it is the right model."""
        if "model" not in detector.info:
            raise InputError(
                "this detector was fitted on scores alone, "
                "so it checks scores (--scores), not images"
            )
        if unknown := set(detector.info["views"]) - set(LIBRARY):
            raise DetectorFileError(
                f"the detector uses the views {sorted(unknown)}; upgrade scoreguard"
            )
        return Guard(detector, *attach(detector, as_classifier(model)))

    @property
    def views(self) -> list[str]:
        return list(self.detector.info["views"])

    def check(self, images: Any, fpr: float | None = None) -> Verdicts:
        """Judge images in any form that `fit` takes. `fpr` overrides the detector's own."""
        parts = [verdicts for _, verdicts in self.stream(images, fpr)]
        return Verdicts.join(parts or [self.check_rows(ImageSet.join([]), [], fpr)])

    def stream(self, images: Any, fpr: float | None = None) -> Iterator[tuple[list[str], Verdicts]]:
        """`check` in flat memory: the names and verdicts of one batch at a time."""
        if isinstance(images, str | os.PathLike) and Path(images).is_dir():
            passed_over, is_empty = PassedOver(), True
            for batch in self.stream_paths([images], fpr, passed_over):
                is_empty = False
                yield batch
            if passed_over.count:
                notify(str(passed_over))
            if is_empty:
                raise InputError(f"{images} holds no images")
            return
        source, size = self.open(images), self.runner.batch_size
        for start in range(0, len(source), size):
            rows = range(start, min(start + size, len(source)))
            yield list(map(source.name, rows)), self.check_rows(source, rows, fpr)

    def stream_paths(
        self,
        paths: Iterable[PathLike],
        fpr: float | None = None,
        passed_over: Callable[[Path], None] = lambda _: None,
    ) -> Iterator[tuple[list[str], Verdicts]]:
        """`stream` over files and everything in folders, without listing them first."""
        size, channels = self.runner.batch_size, self.runner.frame.channels
        for part in open_everything(map(Path, paths), size, channels, passed_over):
            yield from self.stream(part, fpr)

    @neutral()
    def check_rows(self, images: ImageSet, rows: Indices, fpr: float | None = None) -> Verdicts:
        """Judge some pictures, each under all of its readings."""
        return FileCheck(self.detector, self.runner, self.views).run(images, rows, fpr)

    @neutral()
    def check_pixels(self, pixels: Pixels) -> Verdicts:
        """Judge a batch that is already decoded to the model's shape."""
        return self.detector.judge(view_logits(self.runner, self.views, pixels))

    @neutral()
    def calibrate(
        self,
        images: Any,
        fpr: float | None = None,
        *,
        limit: int | None = None,
        progress: bool = True,
    ) -> "Guard":
        """The same guard, with its threshold set on fresh clean images. No attack runs."""
        seen = self.survey(
            self.open(images).sample(limit, 0),
            use_labels=False,
            show=progress,
            also_calibration=False,
        )
        batches = seen.images.batches(self.runner.frame, self.runner.batch_size, seen.rows)
        logits = np.concatenate(
            [view_logits(self.runner, self.views, batch.pixels) for batch in batches]
        )
        used = {**self.detector.info["seen"], CALIBRATION: seen.digests.tobytes().hex()}
        detector = replace(self.detector, info={**self.detector.info, "seen": used})
        renewed = Guard(detector.calibrated_on(logits, fpr), self.classifier, self.runner)
        return renewed.with_flaws_of(seen.images, seen.rows)

    def with_flaws_of(self, images: ImageSet, rows: Indices) -> "Guard":
        """The same guard, knowing how these clean images score when they are misread."""
        flawed = flawed_scores(self.detector, self.runner, self.views, images, rows)
        return replace(self, detector=replace(self.detector, flawed=flawed))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        self.detector.save(path, overwrite=overwrite)

    def open(self, images: Any, labels: Any = None) -> ImageSet:
        return open_images(images, labels, channels=self.runner.frame.channels)

    def survey(
        self, images: ImageSet, *, use_labels: bool, show: bool, also_calibration: bool = True
    ) -> Survey:
        """Survey clean images, less those that the detector has already seen."""
        seen = survey_clean(
            images, self.runner, self.detector.info["class_names"], use_labels=use_labels, show=show
        )
        parts = (FIT, CALIBRATION) if also_calibration else (FIT,)
        used = bytes.fromhex("".join(self.detector.info["seen"][part] for part in parts))
        seen = seen.without(np.frombuffer(used, dtype=np.uint64), "went into making the detector")
        for notice in seen.notices:
            notify(notice)
        return seen
