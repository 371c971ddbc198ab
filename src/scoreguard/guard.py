"""A detector joined to its classifier, which checks images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import COPY
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError
from scoreguard.files import PathLike
from scoreguard.generation.networks import Networks
from scoreguard.generation.settings import Settings
from scoreguard.generation.survey import Survey, open_clean, survey_clean
from scoreguard.hardening.copy import is_given
from scoreguard.images.image_set import ImageSet
from scoreguard.images.sources import open_everything, open_images
from scoreguard.models.classifier import Classifier, as_classifier
from scoreguard.models.context import neutral
from scoreguard.models.identity import attach
from scoreguard.models.runner import Runner
from scoreguard.records import Json
from scoreguard.report.review import Review
from scoreguard.scores.table import CALIBRATION, FIT
from scoreguard.terminal import PassedOver, notify
from scoreguard.views import Observer, View
from scoreguard.views.naming import Views, saved_views
from scoreguard.views.readings import Checker

Stream = Iterator[tuple[list[str], Verdicts]]
_BATCHES = 4
"""Of the model's batches in one of a stream, so that decoding can run ahead of the model."""


@dataclass(frozen=True, eq=False)
class Guard(Checker):
    """Checks images. `fit` makes one, and so does `load` when it is given the model.

    >>> guard.views, guard.detector.fpr
    (['median'], 0.05)
    """

    classifier: Classifier = field(repr=False)
    metrics: Json | None = field(default=None, repr=False)
    """What `fit` measured, as in metrics.json. None for a guard that was loaded from a file."""
    hardened_model: Classifier | None = field(default=None, repr=False)

    @staticmethod
    @neutral()
    def attach(
        detector: Detector, model: Any, views: Views = (), hardened_model: Any = None
    ) -> Guard:
        """Join a detector to `model`, with the saved preprocessing, if it is the right model."""
        classifier, runner = attach(detector.provenance, detector.classes, as_classifier(model))
        transforms = saved_views(detector.provenance, views, runner.frame.shape)
        robust = None if hardened_model is None else as_classifier(hardened_model)
        return Guard.of(detector, classifier, runner, transforms, robust)

    @staticmethod
    def of(
        detector: Detector,
        classifier: Classifier,
        runner: Runner,
        views: Sequence[View],
        hardened_model: Classifier | None = None,
    ) -> Guard:
        if hardened_model and not is_given(detector.networks.get(COPY)):
            notify(f"The detector has no use for the hardened model {hardened_model.name}.")
            hardened_model = None
        observer = Observer(views, Networks(detector.networks, hardened_model).built(runner))
        return Guard(detector, runner, observer, classifier, hardened_model=hardened_model)

    @property
    def views(self) -> list[str]:
        return [view.name for view in self.observer.views]

    @property
    def files_read(self) -> list[Path]:
        """Those of its models, which no output may replace."""
        return [f for model in (self.classifier, self.hardened_model) if model for f in model.files]

    def check(
        self,
        images: Any,
        fpr: float | None = None,
        *,
        report: PathLike | None = None,
        overwrite: bool = False,
    ) -> Verdicts:
        """Judge images in any form that `fit` takes. `fpr` overrides the detector's own.

        `report` names an HTML page of the flagged images, for the person who reviews them.

        >>> attacked = attacks.DDN(steps=12)(model, images[200:220]).images
        >>> bool(guard.check(attacked).flagged.mean() > 0.8)
        True
        """
        guard = replace(self, detector=self.detector.with_fpr(fpr))
        with Review(report, guard.detector, self.files_read, overwrite=overwrite) as review:
            stream = review.of_images(self.batches(images), guard.judging, guard.pictured)
            parts = [verdicts for _, verdicts in stream]
        return Verdicts.join(parts or [self.files(ImageSet.join([]), [])])

    def stream(self, images: Any, fpr: float | None = None) -> Stream:
        """`check` in flat memory: the names and verdicts of one batch at a time.

        >>> [(names, len(verdicts)) for names, verdicts in guard.stream(images[:2])]
        [(['0', '1'], 2)]
        """
        return self.judging(self.batches(images), fpr)

    def judging(self, batches: Iterable[ImageSet], fpr: float | None = None) -> Stream:
        guard = replace(self, detector=self.detector.with_fpr(fpr))
        return ((part.names(), guard.files(part, range(len(part)))) for part in batches)

    def batches(self, images: Any) -> Iterator[ImageSet]:
        if isinstance(images, str | os.PathLike) and Path(images).is_dir():
            yield from self.batches_under([images], passed_over := PassedOver())
            if passed_over.count:
                notify(str(passed_over))
        else:
            opened = open_images(images, channels=self.runner.frame.channels)
            yield from opened.parts(_BATCHES * self.runner.batch_size)

    def batches_under(
        self, paths: Iterable[PathLike], passed_over: PassedOver
    ) -> Iterator[ImageSet]:
        """Of files and everything in folders, without listing them first."""
        size, channels, count = _BATCHES * self.runner.batch_size, self.runner.frame.channels, 0
        for part in open_everything(map(Path, paths), size, channels, passed_over):
            count += len(part)
            yield from part.parts(size)
        if not count:
            raise InputError(f"found no images to check. {passed_over}".strip(" ."))

    @neutral()
    def calibrate(
        self,
        images: Any,
        fpr: float | None = None,
        *,
        limit: int | None = None,
        progress: bool = True,
    ) -> Guard:
        """The same guard, with its threshold set on fresh clean images. No attack runs.

        `scoreguard.outlook` says what the new threshold catches.

        >>> guard.calibrate(images[200:400], fpr=0.01).detector.fpr
        0.01
        """
        settings = Settings(limit=limit, use_labels=False, progress=progress)
        survey, old = self.survey(images, None, settings, without=[FIT]), self.detector.provenance
        provenance = structs.replace(
            old, seen={**old.seen, CALIBRATION: survey.digests.tobytes().hex()}
        )
        detector = replace(self.detector, provenance=provenance, likeness=survey.likeness())
        seen = self.observed(survey.images, survey.rows, in_full=False)
        detector = detector.calibrated_on(*seen, fpr)
        return replace(self, detector=detector, metrics=None).knowing_flaws(
            survey.images, survey.rows
        )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the detector, without the model. A file is replaced only with `overwrite`.

        >>> guard.save("guard.safetensors")
        """
        self.detector.save(path, overwrite=overwrite)

    def survey(
        self,
        images: Any,
        labels: Any,
        settings: Settings,
        without: Iterable[str] = (FIT, CALIBRATION),
    ) -> Survey:
        """Survey clean images, less those that went into these parts, or into a hardened copy."""
        opened, provenance = (
            open_clean(images, labels, self.runner.frame.channels, settings),
            self.detector.provenance,
        )
        used = bytes.fromhex("".join(provenance.seen.get(part, "") for part in (*without, COPY)))
        survey = survey_clean(
            opened, self.classifier, self.runner, settings, provenance.class_names, used
        )
        return replace(survey, protected=tuple(provenance.protected))
