"""Exporting around a model that is ONNX already: its own graph goes into ours as it is."""

from typing import Any

import torch
from torch import Tensor, nn

from scoreguard.errors import require
from scoreguard.models.onnx_network import OnnxNetwork
from scoreguard.models.outputs import unwrap

_DOMAIN = "scoreguard"


class Placeholder(nn.Module):
    """Exports as one node, which `fill` then replaces with the network's graph."""

    def __init__(self, network: OnnxNetwork, example: Tensor, least_opset: int) -> None:
        super().__init__()
        self._onnx = onnx = require("onnx", "onnx")
        outputs = network(example)
        scores = unwrap(outputs, len(example)).flatten().tolist()
        name = next(k for k, v in outputs.items() if hasattr(v, "flat") and list(v.flat) == scores)
        self._is_whole = network.dtype.kind == "u"
        self._shape = outputs[name].shape[1:]
        model = network.model()
        self.opset = next(
            each.version for each in model.opset_import if each.domain in ("", "ai.onnx")
        )
        if self.opset < least_opset:
            model, self.opset = (
                onnx.version_converter.convert_version(model, least_opset),
                least_opset,
            )
        self._model = onnx.compose.add_prefix(model, "model/")
        self._input, self._output = f"model/{network.input.name}", f"model/{name}"

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.round() if self._is_whole else inputs  # A cast would round down.
        shape = (inputs.shape[0], *self._shape)
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Model", (inputs,), dtype=torch.float32, shape=shape, version=1
        )

    def fill(self, outer: Any) -> None:
        inner, nodes, make = self._model.graph, list(outer.graph.node), self._onnx.helper.make_node
        at = next(i for i, node in enumerate(nodes) if node.domain == _DOMAIN)
        kind = next(v.type.tensor_type.elem_type for v in inner.input if v.name == self._input)
        nodes[at : at + 1] = [
            make("Cast", nodes[at].input, [self._input], to=kind),
            *inner.node,
            make("Cast", [self._output], nodes[at].output, to=self._onnx.TensorProto.FLOAT),
        ]
        opsets = {each.domain: each for each in (*self._model.opset_import, *outer.opset_import)}
        del opsets[_DOMAIN], outer.graph.node[:], outer.opset_import[:]
        outer.graph.node.extend(nodes)
        outer.graph.initializer.extend(inner.initializer)
        outer.functions.extend(self._model.functions)
        outer.opset_import.extend(opsets.values())
