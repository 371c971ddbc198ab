"""From a model's name, file or object to something that can be called."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from scoreguard.errors import InputError, ModelError, ScoreguardError, describe
from scoreguard.files import PathLike
from scoreguard.models import hubs, torchscript
from scoreguard.models.fast import private_copy
from scoreguard.models.inputs import Inputs, Loaded, from_input_shape
from scoreguard.models.onnx_network import load_onnx
from scoreguard.plugins import built, load_named

_NEEDS_ARCHITECTURE = (
    "is not a runnable model. If it holds weights alone (a state_dict), name the architecture "
    "too: --model file.py:function --weights WEIGHTS, or --model timm:NAME --weights WEIGHTS"
)


def load_model(model: Any, weights: PathLike | None = None) -> Loaded:
    """A module comes back as a private copy, so nothing done to it reaches the user's."""
    name = str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
    try:
        if isinstance(model, str | os.PathLike):
            loaded = _by_name(name, pretrained=weights is None)
        else:
            loaded = _from_object(model)
        if weights is not None:
            _load_weights(loaded[0], Path(weights))
    except ScoreguardError:
        raise
    except Exception as error:  # This runs the user's code, and other libraries' loaders.
        raise ModelError(f"cannot load the model {name} ({describe(error)})") from error
    return loaded


def _by_name(name: str, *, pretrained: bool) -> Loaded:
    if name.startswith("timm:"):
        return hubs.load_timm(name.removeprefix("timm:"), pretrained=pretrained)
    if name.startswith("hf:"):
        return hubs.load_hugging_face(name.removeprefix("hf:"))
    place, _, attribute = name.rpartition(":")
    if place and attribute.isidentifier():
        return _from_code(name)
    path = Path(name)
    if path.suffix == ".py" or not path.is_file():
        raise ModelError(
            f"no model at {name!r}; name it as file.py:function, package.module:function, "
            "timm:NAME, hf:NAME, or a .pt2, TorchScript or .onnx file"
        )
    if path.suffix.lower() == ".onnx":
        return load_onnx(path)
    if path.suffix.lower() == ".pt2":
        return _from_object(torch.export.load(path))
    if torchscript.is_torchscript(path):
        return _from_object(torchscript.load(path))
    raise ModelError(f"{name} {_NEEDS_ARCHITECTURE.replace('WEIGHTS', name)}")


def _from_code(name: str) -> Loaded:
    try:
        module, model = load_named(name, "model")
    except InputError as error:
        raise ModelError(str(error)) from error
    network, inputs = _from_object(built(model))
    return network, replace(inputs, class_names=inputs.class_names or _class_names(module))


def _from_object(model: Any) -> Loaded:
    if isinstance(model, Mapping):
        raise ModelError(f"a dictionary {_NEEDS_ARCHITECTURE}")
    if isinstance(model, ExportedProgram):
        return _from_graph(model, model.graph_signature.user_inputs)
    if not isinstance(model, nn.Module):
        if not callable(model):
            raise ModelError(f"a {type(model).__name__} is neither a module nor a function")
        return model, Inputs(class_names=_class_names(model))
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    network = private_copy(getattr(model, "_orig_mod", model))
    if isinstance(network, torch.fx.GraphModule):
        return _from_graph(network, None, model)
    # Only a model with its original head can be trusted to want its original preprocessing.
    config = getattr(network, "pretrained_cfg", None)
    if config and config.get("num_classes") == network.num_classes:
        return hubs.describe_timm(network)
    if getattr(network, "name_or_path", None):
        return hubs.describe_hugging_face(network)
    return network, Inputs(class_names=_class_names(network))


def _from_graph(network: Any, input_names: Any, original: Any = None) -> Loaded:
    for node in (original or network).graph.find_nodes(op="placeholder"):
        if (input_names is None or node.name in input_names) and "val" in node.meta:
            return network, from_input_shape(list(node.meta["val"].shape))
    return network, Inputs()


def _class_names(owner: Any) -> tuple[str, ...] | None:
    for attribute in ("class_names", "classes", "CLASS_NAMES", "CLASSES"):
        names = getattr(owner, attribute, None)
        if isinstance(names, list | tuple) and names:
            return tuple(map(str, names))
    return None


def _load_weights(network: Any, path: Path) -> None:
    if not isinstance(network, nn.Module):
        raise ModelError("weights can only be loaded into a PyTorch module")
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        state: Any = load_file(path)
    else:
        state = torch.load(path, map_location="cpu", weights_only=True)
    for key in ("state_dict", "model_state_dict", "model", "net", "state_dict"):
        if isinstance(state.get(key), Mapping):
            state = state[key]
    # DataParallel, torch.compile and Lightning each put a prefix on every key.
    for prefix in ("module.", "_orig_mod.", "module.", "model."):
        if set(state) != set(network.state_dict()) and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    network.load_state_dict(state)
