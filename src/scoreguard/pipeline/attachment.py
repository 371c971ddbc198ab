"""What a detector remembers of its model, and joining the two again."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from scoreguard.data.decode import Frame, framed
from scoreguard.detection.detector import Detector
from scoreguard.detection.splits import CALIBRATION, FIT
from scoreguard.errors import InputError, ModelError, UnreadableImageError, WrongModelError
from scoreguard.models import fingerprint
from scoreguard.models.classifier import Classifier
from scoreguard.models.preprocessing import Normalisation, texture
from scoreguard.models.runner import Runner
from scoreguard.pipeline.survey import Survey
from scoreguard.terminal import notify

_FRAME_KEYS = ("channels", "height", "width", "crop", "interpolation", "floors_crop")
_SAME_RESIZING = 0.75
"""The mean difference in levels. Two libraries' rounding stays under it, and two filters do not."""


def describe_model(
    classifier: Classifier, runner: Runner, seen: Survey, parts: NDArray[np.str_]
) -> dict[str, Any]:
    """What a detector must remember in order to be joined to this model again."""
    names = classifier.class_names(runner.classes)
    if names is None and seen.is_labelled and len(seen.images.class_names or ()) == runner.classes:
        names = seen.images.class_names
    return {
        "output": runner.output,
        "outputs": runner.outputs,
        "class_names": names and list(names),
        "model": {
            "name": classifier.name,
            "frame": {key: vars(runner.frame)[key] for key in _FRAME_KEYS},
            **vars(runner.adapter.normalisation),
            "preprocessing": describe_preprocessing(classifier, runner.frame),
            "fingerprint": runner.fingerprint.tolist(),
        },
        "seen": {part: seen.digests[parts == part].tobytes().hex() for part in (FIT, CALIBRATION)},
    }


def describe_preprocessing(classifier: Classifier, frame: Frame) -> dict[str, Any] | None:
    """A user's or a library's function is never stored, only enough to know it again."""
    if not (classifier.preprocess or frame.resize):
        return None
    function: Any = classifier.preprocess
    return {
        "function": None
        if function is None
        else getattr(function, "__name__", type(function).__name__),
        "colours": vars(classifier.own_normalisation(frame)),
        "source": frame.source,
        "fingerprint": _resizing(frame),
    }


def attach(detector: Detector, given: Classifier) -> tuple[Classifier, Runner]:
    """The model with the saved preprocessing, if it is the one that the detector was fitted for."""
    saved = detector.info["model"]
    frame = Frame(**saved["frame"])
    known = saved.get("preprocessing") or {"function": None, "source": frame.shape}
    if known["function"] and not given.preprocess:
        raise InputError(
            f"the detector was fitted with the preprocessing {known['function']!r}; "
            "give it again with --preprocess, or as Classifier(model, preprocess=)"
        )
    expected, gap = np.array(saved["fingerprint"], dtype=np.float32), np.inf
    # An export may have the normalisation built in, where the original had it outside.
    is_replaced = given.preprocess and not known["function"]
    for normalisation in (None,) if is_replaced else (_normalisation(saved), None):
        classifier = given.bound(frame, normalisation)
        try:
            found = classifier.frame_for(tuple(known["source"]))
            _require_same(known, frame, found, classifier.own_normalisation(found))
            runner = classifier.runner(found, output=detector.info["output"])
        except ModelError as error:
            raise WrongModelError(
                f"this model cannot stand in for {saved['name']}: {error}"
            ) from error
        gap = min(gap, fingerprint.difference(expected, runner.fingerprint))
        if gap <= fingerprint.SAME_MODEL:
            if "preprocessing" not in saved and given.loaded.order and normalisation:
                notify(
                    "This detector was fitted with RGB for a model that takes BGR; fit it again."
                )
            return classifier, runner
    how = f"its scores differ by {gap:.1%}"
    if runner.classes != detector.classes:
        how = f"it has {runner.classes} classes, not {detector.classes}"
    raise WrongModelError(
        f"this is not the model that the detector was fitted for ({saved['name']}): {how}; "
        "use that model and its weights, or fit a new detector"
    )


def _normalisation(saved: dict[str, Any]) -> Normalisation:
    return Normalisation(
        *(saved.get(key) and tuple(saved[key]) for key in ("mean", "std", "order"))
    )


def _require_same(
    known: dict[str, Any], saved: Frame, found: Frame, colours: Normalisation
) -> None:
    is_same = found.shape == saved.shape
    if is_same and "fingerprint" in known:
        gaps = np.subtract(_resizing(found), known["fingerprint"])
        is_same = np.abs(gaps).mean() <= _SAME_RESIZING
    if is_same and known["function"]:
        is_same = colours.is_close(_normalisation(known["colours"]))
    if not is_same:
        raise ModelError(
            "its images are preprocessed in another way; give the preprocessing that the "
            "detector was fitted with (--preprocess)"
        )


def _resizing(frame: Frame) -> list[int]:
    """Levels at fixed places of a fixed picture, as `frame` resizes it."""
    channels, height, width = frame.source
    try:
        pixels = framed(texture((channels, 2 * frame.height + 5, 3 * frame.width + 2)), frame)
    except UnreadableImageError:  # The function's result has a size that follows the picture's.
        pixels = framed(texture((channels, height, width)), frame)
    return list(
        np.rint(255 * pixels.ravel()[np.arange(256) * 7919 % pixels.size]).astype(int).tolist()
    )
