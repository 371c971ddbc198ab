"""A detector joined to its classifier, which checks images."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.data.decode import Frame, Pixels
from scoreguard.data.folders import picture_files
from scoreguard.data.image_set import ImageSet
from scoreguard.data.sources import open_images, open_lazily
from scoreguard.detection.detector import Detector
from scoreguard.detection.splits import CALIBRATION, FIT
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import DetectorFileError, InputError, ModelError, WrongModelError
from scoreguard.files import PathLike
from scoreguard.models import fingerprint
from scoreguard.models.classifier import Classifier, as_classifier
from scoreguard.models.context import neutral
from scoreguard.models.runner import Runner
from scoreguard.pipeline.shards import view_logits
from scoreguard.pipeline.survey import Survey, survey_clean
from scoreguard.terminal import notify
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
        if (saved := detector.info.get("model")) is None:
            raise InputError(
                "this detector was fitted on scores alone, "
                "so it checks scores (--scores), not images"
            )
        if unknown := set(detector.info["views"]) - set(LIBRARY):
            raise DetectorFileError(
                f"the detector uses the views {sorted(unknown)}; upgrade scoreguard"
            )
        frame = Frame(**saved["frame"])
        given = as_classifier(model)
        statistics = {name: saved[name] and tuple(saved[name]) for name in ("mean", "std")}
        expected = np.array(saved["fingerprint"], dtype=np.float32)
        gap = np.inf
        # An export may have the normalisation built in, where the original had it outside.
        for classifier in (given.with_preprocessing(**statistics), given):
            try:
                runner = classifier.runner(frame, output=detector.info["output"])
            except ModelError as error:
                raise WrongModelError(
                    f"this model cannot stand in for {saved['name']}: {error}"
                ) from error
            gap = min(gap, fingerprint.difference(expected, runner.fingerprint))
            if gap <= fingerprint.SAME_MODEL:
                return Guard(detector, classifier, runner)
        how = f"its scores differ by {gap:.1%}"
        if runner.classes != detector.classes:
            how = f"it has {runner.classes} classes, not {detector.classes}"
        raise WrongModelError(
            f"this is not the model that the detector was fitted for ({saved['name']}): {how}; "
            "use that model and its weights, or fit a new detector"
        )

    @property
    def views(self) -> list[str]:
        return list(self.detector.info["views"])

    def check(self, images: Any, fpr: float | None = None) -> Verdicts:
        """Judge images in any form that `fit` takes. `fpr` overrides the detector's own."""
        is_folder = isinstance(images, str | os.PathLike) and Path(images).is_dir()
        # Every picture in a folder is checked, whatever split it is in.
        source = self.open(list(picture_files([Path(images)])) or images if is_folder else images)
        if not len(source):
            return self.check_pixels(np.zeros((0, *self.runner.frame.shape), np.float32), fpr)
        return Verdicts.join([verdicts for _, verdicts in self.stream(source, fpr)])

    def stream(self, images: Any, fpr: float | None = None) -> Iterator[tuple[list[str], Verdicts]]:
        """`check` in flat memory: the names and verdicts of one batch at a time."""
        source = self.open(images)
        for batch in source.batches(self.runner.frame, self.runner.batch_size):
            yield (
                [source.name(row) for row in batch.indices.tolist()],
                self.check_pixels(batch.pixels, fpr, batch.errors),
            )

    def stream_paths(self, paths: Iterable[PathLike]) -> Iterator[tuple[list[str], Verdicts]]:
        """`stream` over files and folders, without listing them first."""
        for part in open_lazily(
            map(Path, paths), self.runner.batch_size, self.runner.frame.channels
        ):
            yield from self.stream(part)

    @neutral()
    def check_pixels(
        self, pixels: Pixels, fpr: float | None = None, errors: Any = None
    ) -> Verdicts:
        """Judge a batch that is already decoded to the model's shape."""
        return self.detector.judge(view_logits(self.runner, self.views, pixels), fpr, errors)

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
        return Guard(detector.calibrated_on(logits, fpr), self.classifier, self.runner)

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


def describe_model(
    classifier: Classifier, runner: Runner, seen: Survey, parts: NDArray[np.str_]
) -> dict[str, Any]:
    """What a detector must remember in order to be joined to this model again."""
    names = classifier.class_names(runner.classes) or seen.images.class_names
    return {
        "output": runner.output,
        "outputs": runner.outputs,
        "class_names": list(names)
        if names
        and len(names) == runner.classes
        and (classifier.class_names(runner.classes) or seen.is_labelled)
        else None,
        "model": {
            "name": classifier.name,
            "frame": asdict(runner.frame),
            "mean": classifier.loaded.mean,
            "std": classifier.loaded.std,
            "fingerprint": runner.fingerprint.tolist(),
        },
        "seen": {part: seen.digests[parts == part].tobytes().hex() for part in (FIT, CALIBRATION)},
    }
