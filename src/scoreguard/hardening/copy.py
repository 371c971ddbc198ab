"""A hardened copy as a gate's network, and what the detector file keeps of it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from scoreguard.attacks.sample import Sample
from scoreguard.errors import InputError, ModelError, WrongModelError
from scoreguard.models import fingerprint
from scoreguard.models.classifier import Classifier
from scoreguard.models.fast import private_copy
from scoreguard.models.runner import Runner
from scoreguard.models.surrogate import Surrogate
from scoreguard.models.trainer import Weights

_STATE, _ROLE = "state.", "hardened model"


@dataclass(frozen=True)
class Copy:
    """From the guarded model's images to logits in its classes."""

    model: Surrogate

    @staticmethod
    def restored(stored: Weights, runner: Runner, given: Classifier | None) -> Copy:
        """The copy that `stored` describes: the `given` model, or else the guarded one's
        architecture with the stored weights."""
        if not is_given(stored):
            state = {k.removeprefix(_STATE): v for k, v in stored.items() if k.startswith(_STATE)}
            copy = Copy.around(_loaded(runner, state), runner)
        elif given is None:
            raise InputError(
                "the detector was fitted with a hardened model of yours; give it again with "
                "--hardened-model (hardened_model=)"
            )
        else:
            columns = stored["columns"].astype(int).tolist()
            copy = Copy(Surrogate.known(given, runner, _ROLE, columns))
        gap = fingerprint.difference(stored["fingerprint"], copy.fingerprint(runner))
        if gap > fingerprint.SAME_MODEL:
            raise WrongModelError(
                f"{copy.model.name} is not the one that the detector was fitted with: its scores "
                f"differ by {min(gap, 1):.1%}; give it with the same weights and preprocessing"
            )
        return copy

    @staticmethod
    def given(model: Classifier, probe: Sample) -> Copy:
        """A robust model of the user's, if it mostly agrees with the guarded one on `probe`."""
        surrogate = Surrogate.of(model, probe.runner, _ROLE)
        replace(surrogate, is_named=False).require_agreement(probe.images, probe.logits)
        return Copy(surrogate)

    @staticmethod
    def around(network: nn.Module, runner: Runner) -> Copy:
        """`network` in the place of the guarded model's own."""
        columns = list(range(runner.classes))
        return Copy(Surrogate("the hardened copy", runner.around(network), columns, True))

    def __call__(self, images: Tensor) -> Tensor:
        runner = self.model.runner
        return self.model.through(runner.forward if images.requires_grad else runner.logits, images)

    @property
    def has_gradients(self) -> bool:
        return self.model.runner.has_gradients

    def fingerprint(self, runner: Runner) -> NDArray[np.float32]:
        return self(torch.from_numpy(fingerprint.probe_images(runner.frame.shape))).numpy()

    def stored(self, runner: Runner, *, with_weights: bool) -> Weights:
        """What `restored` takes."""
        state = _state(self.model.runner.adapter.network) if with_weights else {}
        return {
            "fingerprint": self.fingerprint(runner),
            "columns": np.array(self.model.columns, np.float32),
            **{_STATE + k: v.float().cpu().contiguous().numpy() for k, v in state.items()},
        }


def is_given(stored: Weights | None) -> bool:
    """Whether the copy is a model of the user's, whose weights are not stored."""
    return stored is not None and not any(name.startswith(_STATE) for name in stored)


def is_trainable(runner: Runner) -> bool:
    network = runner.adapter.network
    return isinstance(network, nn.Module) and any(
        p.is_floating_point() for p in network.parameters()
    )


def own_network(runner: Runner) -> nn.Module:
    """A copy of the guarded network, whose weights may be changed."""
    if not is_trainable(runner):
        raise ModelError(
            "a hardened copy is built from a PyTorch module with weights, and this model is none; "
            "give it as one, or fit with a robust model of your own (--hardened-model)"
        )
    return private_copy(runner.adapter.network)  # type: ignore[arg-type]


def _state(network: Any) -> dict[str, Tensor]:
    values = network.state_dict().items()
    return {k: v for k, v in values if isinstance(v, Tensor) and v.is_floating_point()}


def _loaded(runner: Runner, state: Weights) -> nn.Module:
    network = own_network(runner)
    own = _state(network)
    if {k: v.shape for k, v in own.items()} != {k: np.shape(v) for k, v in state.items()}:
        raise WrongModelError(
            "the detector holds the weights of a hardened copy, and this model has other layers; "
            "give the model in the form that it was fitted in"
        )
    for name, tensor in own.items():
        tensor.copy_(torch.tensor(state[name]))
    return network
