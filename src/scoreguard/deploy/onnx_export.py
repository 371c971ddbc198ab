"""One ONNX graph of standard operators, checked against `check` before it is written."""

import io
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from scoreguard import __version__
from scoreguard.deploy.modules import DetectorModule, DetectorOutputs, GuardModule, GuardOutputs
from scoreguard.deploy.splicing import Placeholder, opset_of
from scoreguard.detection.detector import Detector
from scoreguard.detection.gates import COPY
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError, ModelError, describe, require
from scoreguard.files import PathLike, refuse_existing, refuse_inputs, write_bytes
from scoreguard.guard import Guard
from scoreguard.hardening.copy import Copy
from scoreguard.models.context import neutral
from scoreguard.models.fingerprint import probe_images
from scoreguard.models.onnx_network import OnnxNetwork
from scoreguard.models.surrogate import framed

OPSET = 18
TOLERANCE = 0.01
"""How far an exported score may stray, in standard deviations of the clean scores."""


@neutral()
def export(source: Guard | Detector, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a guard as a graph from `images`, or a detector without views as one from `logits`.

    >>> deploy.export(detector, "detector.onnx")
    """
    refuse_existing(path, overwrite=overwrite)
    runtime = require("onnxruntime", "onnx")
    require("onnxscript", "onnx")
    if isinstance(source, Guard):
        refuse_inputs([path], source.files_read)
        detector, examples = source.detector, _example_images(source)
        graph = _guard_graph(source, examples)
    elif source.passes > 1:
        raise InputError("this detector uses views, which need the model; give it with --model")
    else:
        detector = source = source.on_scores_alone()
        examples = _example_outputs(source)
        graph = _convert(DetectorModule(source).eval(), examples, "logits", DetectorOutputs._fields)
    session = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    broken = examples[:3].copy()
    broken.reshape(3, -1)[:2, 0] = np.nan, np.inf
    expected = source.check(np.concatenate([examples, broken]))
    for inputs, rows in (
        (examples, slice(-3)),
        (examples[:1], slice(1)),
        (broken, slice(-3, None)),
    ):
        score, flagged = session.run(["score", "flagged"], {session.get_inputs()[0].name: inputs})
        _verify(score, flagged, expected[rows], detector)
    write_bytes(path, graph)


class _Exported(GuardModule):
    def forward(self, images: Tensor) -> Any:
        outputs, *others = self.explained(images)
        return *outputs, *others


def _guard_graph(guard: Guard, examples: NDArray[np.float32]) -> bytes:
    runners = {"classifier": guard.runner}
    if isinstance(copy := guard.observer.networks.get(COPY), Copy):
        runners["hardened"] = copy.model.runner
    networks = {}
    for name, runner in runners.items():
        if size := runner.adapter.convention.fixed_batch:
            raise ModelError(
                f"the model takes batches of exactly {size}, and the graph must take any; "
                "give the original model, or export it with a free batch size"
            )
        if isinstance(runner.adapter.network, OnnxNetwork):
            networks[name] = runner.adapter.network
    opset, holes = max([OPSET, *(opset_of(each.model()) for each in networks.values())]), {}
    for name, network in networks.items():
        images = framed(torch.from_numpy(examples), runners[name].frame)
        holes[name] = Placeholder(name, network, runners[name].adapter.inputs(images), opset)
    module = _Exported(guard, **{k: runners[k].adapter.around(hole) for k, hole in holes.items()})
    outputs = (*GuardOutputs._fields, "recovered_label", "reason")
    return _convert(module.cpu(), examples, "images", outputs, opset, holes.values())


def _convert(
    module: nn.Module,
    examples: NDArray[Any],
    name: str,
    outputs: Any,
    opset: int = OPSET,
    holes: Iterable[Placeholder] = (),
) -> bytes:
    try:
        with _quiet():
            program = torch.onnx.export(
                module,
                (torch.from_numpy(examples[:3]),),
                input_names=[name],
                output_names=list(outputs),
                dynamic_shapes=[{0: "N"}],
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        model = program.model_proto
        for hole in holes:
            hole.fill(model)
        # The exporter notes on every node the paths and source lines of this machine.
        for part in (model.graph, *model.graph.node, *model.graph.value_info):
            del part.metadata_props[:]
        model.producer_name, model.producer_version = "scoreguard", __version__
        return bytes(model.SerializeToString())
    except Exception as error:  # Tracing runs the user's code.
        raise ModelError(
            f"the model cannot be exported to ONNX ({describe(error.__cause__ or error)}); "
            "give it as a plain PyTorch module, or use `scoreguard serve`"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _verify(
    score: NDArray[Any], flagged: NDArray[Any], expected: Verdicts, detector: Detector
) -> None:
    allowed = TOLERANCE * float(detector.calibration.std()) + 1e-6
    is_near = np.abs(expected.score - detector.threshold) <= allowed
    if not (
        np.allclose(score, expected.score, rtol=1e-4, atol=allowed, equal_nan=True)
        and ((flagged == expected.flagged) | is_near).all()
    ):
        raise ModelError(
            "the exported graph disagrees with check (scores differ by up to "
            f"{np.nanmax(np.abs(score - expected.score), initial=0):.3g}), so nothing was written"
        )


def _example_images(guard: Guard) -> NDArray[np.float32]:
    probes = probe_images(guard.runner.frame.shape)
    noise = np.random.default_rng(0).integers(-8, 9, probes.shape) / 255
    return np.concatenate([probes, probes + noise]).clip(0, 1).astype(np.float32)


def _example_outputs(detector: Detector) -> NDArray[np.float32]:
    from scipy.special import expit, log_softmax, softmax

    count, kind = detector.outputs, detector.provenance.output
    spread = getattr(detector.features, "spread", 3.0)
    logits = np.random.default_rng(0).normal(0, spread, (64, count))
    if kind in ("probabilities", "percentages"):
        logits = softmax(logits, axis=1) if count > 1 else expit(logits)
        logits *= 100 if kind == "percentages" else 1
    elif kind == "log-probabilities":
        logits = log_softmax(logits, axis=1)
    return logits.astype(np.float32)
