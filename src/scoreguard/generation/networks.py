"""The networks of the gates that read the pixels, as they are stored and sent to workers."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from scoreguard.detection.gates import COPY, TEXTURE
from scoreguard.errors import DetectorFileError, describe
from scoreguard.hardening.copy import Copy
from scoreguard.models.classifier import Classifier
from scoreguard.models.runner import Runner
from scoreguard.models.trainer import Weights
from scoreguard.texture.network import TextureNetwork
from scoreguard.views.observer import Network

PLAIN_TEXTURE = "plain-texture"
"""One that was not shown the user's harmless images. It only serves to tell what they cost."""


@dataclass(frozen=True)
class Networks:
    weights: Mapping[str, Weights] = field(default_factory=dict)
    hardened_model: Classifier | None = None
    """The user's own robust model, of which `weights` holds only a fingerprint."""

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: _digest(weights) for name, weights in self.weights.items()}

    def built(self, runner: Runner) -> dict[str, Network]:
        """Each gate's network, for the images of `runner`."""
        builders: dict[str, Callable[[Weights], Network]] = {
            TEXTURE: lambda w: TextureNetwork.of(w, runner.frame.channels, runner.device),
            COPY: lambda w: Copy.restored(w, runner, self.hardened_model),
        }
        builders[PLAIN_TEXTURE] = builders[TEXTURE]
        try:
            return {name: builders[name](weights) for name, weights in self.weights.items()}
        except (KeyError, RuntimeError) as error:
            raise DetectorFileError(
                f"the detector's gates cannot be built ({describe(error)}); upgrade scoreguard"
            ) from error


def _digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(np.asarray(weights[name], np.float32).tobytes())
    return digest.hexdigest()[:16]
