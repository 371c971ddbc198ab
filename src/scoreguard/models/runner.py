"""A classifier bound to one image shape: checked, and ready to give scores and gradients."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from scoreguard.errors import ModelError, describe
from scoreguard.images.decode import Frame
from scoreguard.models import fast
from scoreguard.models.adapter import Adapter
from scoreguard.models.context import batch_pixels, is_out_of_memory, neutral
from scoreguard.models.fingerprint import PROBES
from scoreguard.models.onnx_network import OnnxNetwork
from scoreguard.models.outputs import Unsquashed, ends_in_sigmoids, multi_label_error, output_kind
from scoreguard.scores.kinds import to_logits

Forward = Callable[[Tensor], Tensor]
_AGREEMENT = 1e-4
_BATCH_VALUES = 2**26


class Runner:
    """Takes float32 tensors in [0, 1] on `device`, shaped (N, *frame.shape).

    `examples` starts with the fingerprint's probe images. `precision` is the relative rounding
    of the model as its owner runs it. `output` is how to read a single output, where known.
    """

    def __init__(
        self,
        adapter: Adapter,
        frame: Frame,
        examples: Tensor,
        *,
        precision: float,
        accelerate: bool,
        output: str | None = None,
    ) -> None:
        self.adapter, self.frame, self.precision = adapter, frame, precision
        self.device = adapter.convention.device
        self._examples = examples.to(self.device)
        self.batch_size = len(examples)
        self._raw = self._in_parts(adapter, self._examples)
        if not self._raw.isfinite().all(dim=1).any():
            raise ModelError("the model's scores are NaN or infinite for every image tried")
        self._refuse_unsteady()
        self.output = output if output and self._raw.shape[1] == 1 else output_kind(self._raw)
        if self.output == "logits" and ends_in_sigmoids(adapter, self._examples[:1]):
            raise multi_label_error()
        logits = to_logits(self._raw, self.output)
        self.outputs: int = self._raw.shape[1]
        self.classes: int = logits.shape[1]
        self.usual_spread = float((logits.amax(dim=1) - logits.amin(dim=1)).nanmedian())
        self.class_names: tuple[str, ...] | None = None
        self.fingerprint: NDArray[np.float32] = logits[:PROBES].cpu().numpy()
        self.turn: AbstractContextManager[Any] = nullcontext()
        """Held for each batch of a check. A lock here lets threads share the model."""
        self._accelerate = accelerate
        self._scoring = self._quickest(adapter)
        if self.batch_size == len(examples):  # Otherwise memory has run out already.
            self.batch_size = self._best_batch_size()

    def _best_batch_size(self) -> int:
        size, least = batch_pixels(self.device) // (self.frame.height * self.frame.width), 8
        if self.device.type == "cpu":
            least = max(least, torch.get_num_threads())
            if self.is_accelerated:
                # A network with large maps is quicker in batches that stay near the cache.
                values = fast.map_values(self._scoring, self._examples[:2])
                size = min(size, _BATCH_VALUES // max(values, 1))
        return min(max(size, least), 2048)

    @property
    def is_accelerated(self) -> bool:
        return self._scoring is not self.adapter

    def around(self, network: nn.Module) -> Runner:
        """A runner for another network that is called in the same way."""
        return Runner(
            self.adapter.around(network),
            self.frame,
            self._examples,
            precision=self.precision,
            output=self.output,
            accelerate=self._accelerate,
        )

    def logits(self, images: Tensor) -> Tensor:
        """Float32 logits shaped (N, classes), in as many batches as it takes."""
        try:
            with torch.no_grad():
                scores = self._in_parts(self._scoring, images) if len(images) else self._raw[:0]
        except ModelError:
            raise
        except Exception as error:  # The user's code may raise anything.
            raise ModelError(f"the model failed ({describe(error)})") from error
        return to_logits(scores, self.output)

    def in_batches[Result](
        self, work: Callable[[slice], Result], count: int, passes: int = 1
    ) -> list[Result]:
        """`work` on each batch of `count` images, which take `passes` places each.

        When memory runs out, the batch is halved for good and tried again.
        """
        results, start = [], 0
        while start < count:
            size = min(max(1, self.batch_size // passes), count - start)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except Exception as error:
                if not is_out_of_memory(error) or size == 1:
                    raise
                self.batch_size = max(1, min(self.batch_size, size * passes // 2))
        return results

    def _in_parts(self, forward: Forward, images: Tensor) -> Tensor:
        return torch.cat(self.in_batches(lambda rows: forward(images[rows]), len(images)))

    def forward(self, images: Tensor, *, rough: bool = False) -> Tensor:
        """Differentiable logits. With `rough`, only their gradient's direction is reliable."""
        forward = self._rough if rough else self._differentiable
        if forward is None:
            raise ModelError(
                "this attack needs gradients, and the model gives none; "
                "use Square, Boundary, HopSkipJump or Transfer, or bring your own attacked images"
            )
        return forward(images)

    def gradient(
        self, images: Tensor, loss: Forward, *, rough: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the gradient of each image's `loss(logits)`; zero where not finite."""
        return gradient_of(lambda x: self.forward(x, rough=rough), images, loss)

    @cached_property
    def has_gradients(self) -> bool:
        """False also where rounding inside the model makes every gradient zero."""
        with neutral():
            return self._differentiable is not None and bool(self._sample(self.forward).any())

    @cached_property
    def graph(self) -> Adapter | None:
        """The model as plain PyTorch operations, where it can be had as such."""
        network = self.adapter.network
        if not isinstance(network, OnnxNetwork):
            return None if self.adapter.convention.as_numpy else self.adapter
        size = self.adapter.convention.fixed_batch or PROBES
        twin = network.twin(self.adapter.inputs(self._examples[torch.arange(size) % PROBES]))
        return None if twin is None else self.adapter.around(twin)

    @cached_property
    def _quick_graph(self) -> nn.Module | None:
        if self.graph is self.adapter:
            return self._scoring
        return None if self.graph is None else self._quickest(self.graph)

    @cached_property
    def _differentiable(self) -> Forward | None:
        for graph in filter(None, dict.fromkeys([self._quick_graph, self.graph])):
            forward = self.as_logits(graph)
            try:
                self._sample(forward)
            except (RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                continue
            return forward
        return None

    @cached_property
    def _rough(self) -> Forward | None:
        """The model in bfloat16, where the hardware is quicker at it and the gradient survives."""
        exact = self._differentiable
        if (
            exact is None
            or self._quick_graph is self.graph
            or not fast.has_fast_bfloat16(self.device)
        ):
            return exact
        assert isinstance(self._quick_graph, Adapter) and isinstance(
            self._quick_graph.network, nn.Module
        )
        graph = copy.deepcopy(self._quick_graph)
        graph.network.to(torch.bfloat16)  # type: ignore[attr-defined]
        graph.convention = replace(graph.convention, dtype=torch.bfloat16)
        rough = self.as_logits(graph)
        try:
            likeness = torch.cosine_similarity(self._sample(rough), self._sample(exact))
            logits = self._in_parts(exact, self._examples)
            error = (self._in_parts(rough, self._examples) - logits).std(dim=1).median()
        except RuntimeError:
            return exact
        is_close = error <= 0.05 * logits.std(dim=1).median()
        return rough if likeness.median() > 0.85 and is_close else exact

    def as_logits(self, graph: Forward) -> Forward:
        """`graph` gives what the model does. This gives logits, with their gradients."""
        if self.output == "probabilities":
            unsquashed = Unsquashed(graph)
            logits = self._in_parts(unsquashed, self._examples)
            again = logits.softmax(dim=1)[:, -self._raw.shape[1] :]
            if torch.allclose(again, self._raw, atol=1e-3, equal_nan=True):
                return unsquashed
        return lambda images: to_logits(graph(images), self.output)

    def _sample(self, forward: Forward) -> Tensor:
        # With a little texture, since in smooth images rounding decides the ties in max-pooling.
        grain = torch.randn(self._examples.shape, generator=torch.Generator().manual_seed(0))
        images = (self._examples + 0.02 * grain.to(self.device)).clamp(0, 1)
        gradient = self._in_parts(
            lambda part: gradient_of(forward, part, lambda z: z.amax(dim=1) - z.mean(dim=1))[1],
            images,
        )
        return gradient.flatten(1)

    def _quickest(self, graph: Adapter) -> Adapter:
        """The fast path, unless it fails or disagrees with the user's model."""
        network = graph.network
        is_plain = isinstance(network, nn.Module) and not isinstance(
            network, torch.jit.ScriptModule
        )
        if not (self._accelerate and is_plain):
            return graph
        try:
            quick = fast.accelerated(graph, self._examples[:2])
            assert isinstance(quick, Adapter)
            return (
                quick if self._agrees(self._in_parts(quick, self._examples), _AGREEMENT) else graph
            )
        except Exception:  # A network may rely on anything about its layers or memory layout.
            return graph

    def _agrees(self, scores: Tensor, tolerance: float) -> bool:
        expected, scores = self._raw[: len(scores)].nan_to_num(0, 0, 0), scores.nan_to_num(0, 0, 0)
        everything = self._raw.nan_to_num(0, 0, 0)
        allowed = tolerance * (everything.max() - everything.min()) + 1e-6 * everything.abs().max()
        return bool((scores - expected).abs().max() <= allowed)

    def _refuse_unsteady(self) -> None:
        if not self._agrees(self._in_parts(self.adapter, self._examples), _AGREEMENT):
            raise ModelError(
                "the model gives different scores for the same input; it has active dropout or "
                "another source of randomness, so export or wrap it in eval mode"
            )
        if not self._agrees(self._in_parts(self.adapter, self._examples[:2]), 100 * _AGREEMENT):
            raise ModelError(
                "the model's scores for an image depend on the others in its batch, as with batch "
                "norm in training mode; export or wrap it in eval mode"
            )


def gradient_of(forward: Forward, images: Tensor, loss: Forward) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits = forward(images)
        (gradient,) = torch.autograd.grad(loss(logits).sum(), images)
    return logits.detach(), gradient.nan_to_num_(0, 0, 0)
