"""Attacks from Foolbox, from ART or in a plain function, on our driver."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scoreguard.attacks.base import Attack, stretched
from scoreguard.attacks.geometry import each
from scoreguard.attacks.sample import Sample
from scoreguard.attacks.target import Search, Target
from scoreguard.errors import InputError, ScoreguardError, describe
from scoreguard.models.context import is_out_of_memory
from scoreguard.models.runner import Runner
from scoreguard.plugins import code_digest, name_of
from scoreguard.tensors import to_numpy


@dataclass(frozen=True)
class Foreign(Attack):
    """Someone else's attack, rounded to 8 bits and rechecked like ours.

    `attacks=` wraps one by itself, so this is needed only to give a budget: `epsilon`, on the
    [0, 1] scale, in the attack's own norm. A function's norm is L-infinity.

    >>> def brighten(model, images, labels):
    ...     return images + 0.5
    >>> result = attacks.Foreign(brighten, epsilon=8 / 255)(model, images[:4])
    >>> round(255 * float(result.norm.max()))
    8
    """

    attack: Any
    """A Foolbox attack, an ART attack, or a function of (model, images, labels)."""
    epsilon: float | None = None

    needs_gradients = False  # If it does, it finds out by asking for one.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self._is("art") or callable(self.attack)) or isinstance(self.attack, type):
            raise InputError(
                f"{self.name} is no attack; give one of scoreguard's, Foolbox's or ART's, built "
                "with its settings, or a function of (model, images, labels)"
            )
        if self._is("foolbox", "FixedEpsilonAttack") and self.epsilon is None:
            raise InputError(
                f"{self.name} needs a budget; give it as attacks.Foreign(attack, epsilon=8 / 255), "
                "or as file.py:name:8/255"
            )

    def require(self, sample: Sample) -> None:
        if self._is("art") and bool(self.attack.targeted) != (sample.targets is not None):
            raise InputError(
                f"{self.name} was built with targeted={self.attack.targeted}, and is called "
                f"{'without' if sample.targets is None else 'with'} targets"
            )

    @property
    def name(self) -> str:  # type: ignore[override]
        return name_of(self.attack)

    @property
    def order(self) -> float:  # type: ignore[override]
        if self._is("foolbox"):
            try:
                return float(self.attack.distance.p)
            except ValueError:  # It leaves the choice of a distance to its user.
                return 2
        if self._is("art"):
            return float(getattr(self.attack, "norm", 2 if self._art_budget is None else math.inf))
        return math.inf

    @property
    def budget(self) -> float:
        return self.epsilon or self._art_budget or math.inf

    def identity(self) -> str:
        return f"{super().identity()} {code_digest(self.attack)}"

    def start(self, target: Target, search: Search) -> Search:
        model, targets = (
            _Counting(target.runner).eval(),
            ~search.goals if search.is_targeted else None,
        )
        try:
            with _seeded(self.seed), torch.enable_grad():
                found = self._run(model, search.originals.clone(), search.labels.clone(), targets)
            images = torch.tensor(to_numpy(found).copy()).to(search.originals)
        except Exception as error:  # This runs someone else's code.
            if isinstance(error, ScoreguardError) or is_out_of_memory(error):
                raise
            raise InputError(f"the attack {self.name} failed ({describe(error)})") from error
        if images.shape != search.originals.shape or images.nan_to_num().abs().max() > 5:
            raise InputError(
                f"the attack {self.name} must return images of the same shape, in [0, 1]"
            )
        is_finite = each(images.isfinite().flatten(1).all(dim=1))
        best = images.where(is_finite, search.originals).clamp(0, 1)
        return search.finished(best, model.images // len(images))

    def finish(self, target: Target, search: Search) -> Tensor:
        is_minimal = self.budget == math.inf and (self._is("foolbox") or self._is("art"))
        if is_minimal and self.quantize:
            return stretched(target, search, 0, quantize=True)
        return super().finish(target, search)

    def _run(self, model: nn.Module, images: Tensor, labels: Tensor, targets: Tensor | None) -> Any:
        if self._is("foolbox"):
            import foolbox

            wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
            goal = labels if targets is None else foolbox.TargetedMisclassification(targets)
            if self.epsilon is None and hasattr(self.attack, "run"):
                return self.attack.run(wrapped, images, goal)
            return self.attack(wrapped, images, goal, epsilons=self.epsilon)[1]
        if not self._is("art"):
            return self.attack(
                model, images, labels, **({} if targets is None else {"targets": targets})
            )
        # An ART attack brings its own estimator, in that one's layout and range.
        estimator, scale = self.attack.estimator, self._art_scale
        is_last = not getattr(estimator, "channels_first", True)
        batch = (images.permute(0, 2, 3, 1) if is_last else images).cpu().numpy() * scale
        classes = (labels if targets is None else targets).cpu().numpy()
        found = self.attack.generate(batch, np.eye(estimator.nb_classes)[classes]) / scale
        return found.transpose(0, 3, 1, 2) if is_last else found

    def _is(self, library: str, name: str = "") -> bool:
        """Told by the names of its base classes, so that neither library need be installed."""
        bases = type(self.attack).__mro__
        return any(b.__module__.split(".")[0] == library and name in b.__name__ for b in bases)

    @property
    def _art_scale(self) -> float:
        limits = self.attack.estimator.clip_values
        return 255 if limits is not None and np.max(limits) > 128 else 1

    @property
    def _art_budget(self) -> float | None:
        eps = getattr(self.attack, "eps", None) if self._is("art") else None
        return None if eps is None else float(np.max(eps)) / self._art_scale


class _Counting(nn.Module):
    """The model as a foreign attack gets it: from images in [0, 1] to logits."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner, self.images = runner, 0
        # Libraries read a model's device off its first parameter.
        self.place = nn.Parameter(torch.zeros(0, device=runner.device))

    def forward(self, images: Tensor) -> Tensor:
        self.images += len(images)
        needs_gradient = images.requires_grad and torch.is_grad_enabled()
        return self.runner.forward(images) if needs_gradient else self.runner.logits(images)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Foreign attacks draw from the global generators, which are the caller's too."""
    state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002
