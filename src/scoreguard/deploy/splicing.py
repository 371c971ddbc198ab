"""Exporting around a model that is ONNX already: its own graph goes into ours as it is."""

from typing import Any

import torch
from torch import Tensor, nn

from scoreguard.errors import require
from scoreguard.models.onnx_network import OnnxNetwork
from scoreguard.models.outputs import unwrap

_DOMAIN = "scoreguard"


def opset_of(model: Any) -> int:
    return next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))


class Placeholder(nn.Module):
    """Exports as one node, which `fill` then replaces with the network's graph."""

    def __init__(self, name: str, network: OnnxNetwork, example: Tensor, opset: int) -> None:
        super().__init__()
        self._onnx = onnx = require("onnx", "onnx")
        self._name = name
        outputs = network(example)
        scores = unwrap(outputs, len(example)).flatten().tolist()
        output = next(
            k for k, v in outputs.items() if hasattr(v, "flat") and list(v.flat) == scores
        )
        self._is_whole = network.dtype.kind == "u"
        self._shape = outputs[output].shape[1:]
        model = network.model()
        if opset_of(model) < opset:
            model = onnx.version_converter.convert_version(model, opset)
        self._model = onnx.compose.add_prefix(model, f"{name}/")
        self._input, self._output = f"{name}/{network.input.name}", f"{name}/{output}"

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.round() if self._is_whole else inputs  # A cast would round down.
        shape = (inputs.shape[0], *self._shape)
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::{self._name}", (inputs,), dtype=torch.float32, shape=shape, version=1
        )

    def fill(self, outer: Any) -> None:
        inner, nodes, make = self._model.graph, list(outer.graph.node), self._onnx.helper.make_node
        at = next(
            i
            for i, node in enumerate(nodes)
            if (node.domain, node.op_type) == (_DOMAIN, self._name)
        )
        kind = next(v.type.tensor_type.elem_type for v in inner.input if v.name == self._input)
        nodes[at : at + 1] = [
            make("Cast", nodes[at].input, [self._input], to=kind),
            *inner.node,
            make("Cast", [self._output], nodes[at].output, to=self._onnx.TensorProto.FLOAT),
        ]
        opsets = {each.domain: each for each in (*self._model.opset_import, *outer.opset_import)}
        if all(node.domain != _DOMAIN for node in nodes):
            del opsets[_DOMAIN]
        del outer.graph.node[:], outer.opset_import[:]
        outer.graph.node.extend(nodes)
        outer.graph.initializer.extend(inner.initializer)
        outer.functions.extend(self._model.functions)
        outer.opset_import.extend(opsets.values())
