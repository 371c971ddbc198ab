"""What a detector remembers of its model, and joining the two again."""

import numpy as np
from msgspec.structs import asdict

from scoreguard.errors import InputError, ModelError, UnreadableImageError, WrongModelError
from scoreguard.images.decode import Frame, framed
from scoreguard.models import fingerprint
from scoreguard.models.classifier import Classifier
from scoreguard.models.preprocessing import is_close, texture
from scoreguard.models.runner import Runner
from scoreguard.plugins import name_of
from scoreguard.scores import provenance as saved_as
from scoreguard.scores.provenance import Normalisation, Preprocessing, Provenance, SavedModel
from scoreguard.terminal import notify

_SAME_RESIZING = 0.75
"""The mean difference in levels. Two libraries' rounding stays under it, and two filters do not."""


def describe_model(classifier: Classifier, runner: Runner) -> SavedModel:
    frame, function, preprocessing = runner.frame, classifier.preprocess, None
    if function or frame.resize:
        name, colours = name_of(function) if function else None, classifier.own_normalisation(frame)
        preprocessing = Preprocessing(name, colours, frame.source, _resizing(frame))
    return SavedModel(
        **asdict(runner.adapter.normalisation),
        name=classifier.name,
        frame=saved_as.SavedFrame(*frame.shape, frame.crop, frame.interpolation, frame.floors_crop),
        fingerprint=runner.fingerprint.tolist(),
        preprocessing=preprocessing,
    )


def attach(provenance: Provenance, classes: int, given: Classifier) -> tuple[Classifier, Runner]:
    """The model with the saved preprocessing, if it is the one that the detector was fitted for."""
    if (saved := provenance.model) is None:
        raise InputError(
            "this detector was fitted on scores alone, so it checks scores (--scores), not images"
        )
    frame, known = Frame(**asdict(saved.frame)), saved.preprocessing
    function = known and known.function
    if function and not given.preprocess:
        raise InputError(
            f"the detector was fitted with the preprocessing {function!r}; "
            "give it again with --preprocess, or as Classifier(model, preprocess=)"
        )
    expected, gap = np.array(saved.fingerprint, dtype=np.float32), np.inf
    # An export may have the normalisation built in, where the original had it outside.
    stored = (
        []
        if given.preprocess and not function
        else [Normalisation(saved.mean, saved.std, saved.order)]
    )
    for normalisation in (*stored, None):
        classifier = given.bound(frame, normalisation)
        try:
            found = classifier.frame_for(known.source if known else frame.shape)
            if found.shape != frame.shape or (known and _differs(known, classifier, found)):
                raise ModelError(
                    "its images are preprocessed in another way; give the preprocessing that the "
                    "detector was fitted with (--preprocess)"
                )
            runner = classifier.runner(found, output=provenance.output)
        except ModelError as error:
            raise WrongModelError(
                f"this model cannot stand in for {saved.name}: {error}"
            ) from error
        gap = min(gap, fingerprint.difference(expected, runner.fingerprint))
        if gap <= fingerprint.SAME_MODEL:
            if given.inputs.order and normalisation and not (saved.order or function):
                notify(
                    "This detector was fitted with RGB for a model that takes BGR; fit it again."
                )
            return classifier, runner
    how = f"its scores differ by {gap:.1%}"
    if runner.classes != classes:
        how = f"it has {runner.classes} classes, not {classes}"
    raise WrongModelError(
        f"this is not the model that the detector was fitted for ({saved.name}): {how}; "
        "use that model and its weights, or fit a new detector"
    )


def _differs(known: Preprocessing, classifier: Classifier, frame: Frame) -> bool:
    if known.function and not is_close(classifier.own_normalisation(frame), known.colours):
        return True
    return bool(np.abs(np.subtract(_resizing(frame), known.fingerprint)).mean() > _SAME_RESIZING)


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
