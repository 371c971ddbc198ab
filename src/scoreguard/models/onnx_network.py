"""An ONNX file as a network: onnxruntime scores it, and a checked PyTorch twin gives gradients."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from scoreguard.errors import describe, require
from scoreguard.models.inputs import Loaded, from_input_shape
from scoreguard.models.outputs import unwrap
from scoreguard.terminal import notify

_INPUT_TYPES = {"tensor(float16)": "float16", "tensor(double)": "float64", "tensor(uint8)": "uint8"}


def load_onnx(path: Path) -> Loaded:
    network = OnnxNetwork(path)
    inputs = from_input_shape(network.input.shape)
    return network, replace(inputs, std=(1 / 255,)) if network.dtype == np.uint8 else inputs


class OnnxNetwork:
    """Works from its files, since a graph of over 2 GB does not fit in one protobuf message."""

    def __init__(self, path: Path, keep: Any = None) -> None:
        """`keep` is the temporary folder that holds `path`, if any."""
        runtime = require("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads that spin would take the cores from PyTorch between calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.path, self._keep = path.absolute(), keep
        self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        (self.input,) = self._session.get_inputs()
        self.dtype = np.dtype(_INPUT_TYPES.get(self.input.type, "float32"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, ({name: (self.path.parent / name).read_bytes() for name in self.files()},)

    def __call__(self, images: Tensor) -> dict[str, NDArray[Any]]:
        images = images.round().clamp(0, 255) if self.dtype == np.uint8 else images
        pixels = np.ascontiguousarray(images.numpy(), self.dtype)
        outputs = self._session.run(None, {self.input.name: pixels})
        return {
            spec.name: out for spec, out in zip(self._session.get_outputs(), outputs, strict=True)
        }

    def files(self) -> list[str]:
        """The graph's file, and then any that hold its weights, from the graph's folder."""
        graph = require("onnx", "onnx").load(self.path, load_external_data=False).graph
        tensors = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute)]
        places = {
            e.value for tensor in tensors for e in tensor.external_data if e.key == "location"
        }
        return [self.path.name, *sorted(places)]

    def model(self) -> Any:
        return require("onnx", "onnx").load(self.path)

    def twin(self, example: Tensor) -> nn.Module | None:
        """The graph in PyTorch, if its scores and its gradient agree with onnxruntime's."""
        try:
            with warnings.catch_warnings(action="ignore"):
                converter = require("onnx2pytorch", "onnx")
                twin: nn.Module = converter.ConvertModel(self._in_float32(), experimental=True)
                self._verify(twin.eval().requires_grad_(False), example)
        except Exception as error:  # The converter fails in many ways on operators that it lacks.
            notify(f"This ONNX model has no usable gradients ({describe(error)}).")
            return None
        return twin

    def _in_float32(self) -> Any:
        onnx, model = require("onnx", "onnx"), self.model()
        half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
        attributes = [attribute for node in model.graph.node for attribute in node.attribute]
        for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type == half:
                values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        for attribute in attributes:
            if attribute.name == "to" and attribute.i == half:
                attribute.i = single
        return model

    def _verify(self, twin: nn.Module, example: Tensor) -> None:
        def scores(images: Tensor) -> Tensor:
            return unwrap(self(images), len(images))

        if self.dtype == np.uint8:
            example = example.round()
        expected = scores(example)
        with torch.enable_grad():
            inputs = example.clone().requires_grad_()
            twins = unwrap(twin(inputs), len(example))
            weights = torch.linspace(-1, 1, twins.shape[1] + 1)[1:]
            (gradient,) = torch.autograd.grad((twins @ weights).sum(), inputs)
        is_coarse = self.dtype.itemsize < 4
        if (
            not (twins - expected).abs().max()
            <= (1e-2 if is_coarse else 1e-3) * expected.abs().max()
        ):
            raise ValueError("the converted model's scores differ")
        # A coarse input needs a step of a whole level, over which a network is less linear.
        step = gradient / gradient.abs().max()
        if self.dtype == np.uint8:
            step = (1.49 * step).round()
        else:
            step *= (2e-2 if is_coarse else 1e-3) * example.std()
        measured = ((scores(example + step) - scores(example - step)) @ weights).sum() / 2
        if not (0.5 if is_coarse else 0.8) < measured / (gradient * step).sum() < 1.25:
            raise ValueError("the converted model's gradient fails a finite-difference check")


def _unpacked(files: dict[str, bytes]) -> OnnxNetwork:
    folder = tempfile.TemporaryDirectory()
    for name, content in files.items():
        Path(folder.name, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder.name, name).write_bytes(content)
    return OnnxNetwork(Path(folder.name, next(iter(files))), folder)
