"""An ONNX file as a network: onnxruntime scores it, and a checked PyTorch twin gives gradients."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scoreguard.errors import describe, require
from scoreguard.models.loaded import Loaded, from_input_shape
from scoreguard.models.outputs import unwrap
from scoreguard.terminal import notify

_INPUT_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64}


def load_onnx(path: Path) -> Loaded:
    # Going through onnx gathers weights that are kept in a file beside the graph.
    network = OnnxNetwork(require("onnx", "onnx").load(path).SerializeToString())
    return from_input_shape(network, network.input.shape)


class OnnxNetwork:
    def __init__(self, graph: bytes) -> None:
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads that spin would take the cores from PyTorch between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.graph = graph
        self._session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        (self.input,) = self._session.get_inputs()

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxNetwork, (self.graph,)

    def __call__(self, images: Tensor) -> dict[str, Any]:
        pixels = np.ascontiguousarray(images.numpy(), _INPUT_TYPES.get(self.input.type, np.float32))
        outputs = self._session.run(None, {self.input.name: pixels})
        return {
            spec.name: out for spec, out in zip(self._session.get_outputs(), outputs, strict=True)
        }

    def twin(self, example: Tensor) -> nn.Module | None:
        """The graph in PyTorch, if its scores and its gradient agree with onnxruntime's."""
        try:
            with warnings.catch_warnings(action="ignore"):
                converter = require("onnx2pytorch", "onnx")
                graph = require("onnx", "onnx").load_from_string(self.graph)
                twin: nn.Module = converter.ConvertModel(graph, experimental=True)
                self._verify(twin.eval().requires_grad_(False), example)
        except Exception as error:  # The converter fails in many ways on operators that it lacks.
            notify(f"This ONNX model has no usable gradients ({describe(error)}).")
            return None
        return twin

    def _verify(self, twin: nn.Module, example: Tensor) -> None:
        def scores(images: Tensor) -> Tensor:
            return unwrap(self(images), len(images))

        expected = scores(example)
        with torch.enable_grad():
            inputs = example.clone().requires_grad_()
            seen = unwrap(twin(inputs), len(example))
            weights = torch.linspace(-1, 1, seen.shape[1] + 1)[1:]
            (gradient,) = torch.autograd.grad((seen @ weights).sum(), inputs)
        if not (seen - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise ValueError("the converted model's scores differ")
        step = gradient * (1e-3 * example.std() / gradient.abs().max())
        measured = ((scores(example + step) - scores(example - step)) @ weights).sum() / 2
        if not 0.8 < measured / (gradient * step).sum() < 1.25:
            raise ValueError("the converted model's gradient fails a finite-difference check")
