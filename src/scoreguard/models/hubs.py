"""Models from timm and Hugging Face, with their library's own preprocessing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec.structs import asdict
from PIL import Image
from torch import Tensor, nn

from scoreguard.errors import require
from scoreguard.models.inputs import Inputs, Loaded
from scoreguard.models.outputs import multi_label_error
from scoreguard.models.preprocessing import study
from scoreguard.records import Scalars

_PHOTOGRAPH = (360, 480)


def load_timm(name: str, *, pretrained: bool) -> Loaded:
    return describe_timm(require("timm", "timm").create_model(name, pretrained=pretrained))


def describe_timm(network: Any) -> Loaded:
    data = require("timm.data", "timm")
    config = data.resolve_model_data_config(network)
    # With in_chans=1, the configuration still describes the colour model.
    first = next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)
    if getattr(network, "in_chans", getattr(first, "in_channels", 3)) == 1:
        config |= {key: (sum(config[key]) / len(config[key]),) for key in ("mean", "std")}
        config["input_size"] = (1, *config["input_size"][1:])
    names = network.pretrained_cfg.get("label_names")
    if not names and (subset := data.infer_imagenet_subset(network)):
        info = data.ImageNetInfo(subset)
        names = [f"{info.label_name_to_description(key)}, {key}" for key in info.label_names()]
    return _with_transform(
        network,
        data.create_transform(**config),
        config["input_size"][0],
        class_names=tuple(names) if names else None,
        **_timm_crop(config),
    )


def load_hugging_face(name: str) -> Loaded:
    transformers = require("transformers", "hf")
    network, report = transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"it has no trained weights for {sorted(report['missing_keys'])[:3]}")
    return describe_hugging_face(network)


def describe_hugging_face(network: Any) -> Loaded:
    if network.config.problem_type == "multi_label_classification":
        raise multi_label_error()
    processor = require("transformers", "hf").AutoImageProcessor.from_pretrained(
        network.name_or_path, trust_remote_code=False
    )
    names = tuple(name for _, name in sorted(network.config.id2label.items()))
    transform = partial(processor, return_tensors="pt")
    if "spatial_shapes" in getattr(processor, "model_input_names", ()):
        patches = _Patches(network, processor.patch_size, processor.max_num_patches)
        whole = partial(_from_patches, transform, processor.patch_size)
        return _with_transform(patches, whole, 3, class_names=names, size=None)
    channels = getattr(network.config, "num_channels", 3)
    crop = _processor_crop(processor)
    return _with_transform(network, transform, channels, class_names=names, **crop)


def _with_transform(
    network: nn.Module, function: Callable[[Any], Any], channels: int, **known: Any
) -> Loaded:
    transform = replace(study(function, (channels, *_PHOTOGRAPH)), is_pure=True)
    found: Any = {"size": transform.shape[1:], **asdict(transform.normalisation), **known}
    return network, Inputs(transform.shape[0], transform=transform, **found)


def _timm_crop(config: Any) -> Scalars:
    """A plain crop like the library's, for another --size or for an export without the library."""
    crop = None if config["crop_mode"] == "squash" else min(config["crop_pct"], 1.0)
    return {"crop": crop, "interpolation": config["interpolation"]}


def _processor_crop(processor: Any) -> Scalars:
    """As `_timm_crop`."""
    if hasattr(processor, "data_config"):
        return _timm_crop(processor.data_config)
    short_side, crop = processor.size.get("shortest_edge"), None
    if getattr(processor, "do_center_crop", False):
        crop = min(1.0, processor.crop_size["height"] / (short_side or processor.size["height"]))
    elif short_side and short_side < 384:  # From 384 up, ConvNeXt's processor stretches instead.
        crop = getattr(processor, "crop_pct", None) or 1.0
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    return {"crop": crop, "interpolation": interpolation, "floors_crop": True}


def _from_patches(processor: Callable[[Any], Any], side: int, image: Image.Image) -> Tensor:
    """SigLIP 2's processor returns a padded list of patches. This is the image that they tile."""
    inputs = processor(image)
    rows, columns = inputs["spatial_shapes"][0].tolist()
    patches = inputs["pixel_values"][0, : rows * columns].view(rows, columns, side, side, -1)
    return patches.permute(4, 0, 2, 1, 3).reshape(-1, rows * side, columns * side)


class _Patches(nn.Module):
    """The inverse of `_from_patches`, in front of its network."""

    def __init__(self, network: nn.Module, side: int, most: int) -> None:
        super().__init__()
        self.network, self.side, self.most = network, side, most

    def forward(self, images: Tensor) -> Any:
        count, rows, columns = images.shape[0], *(n // self.side for n in images.shape[2:])
        tiles = images.reshape(count, -1, rows, self.side, columns, self.side)
        patches = tiles.permute(0, 2, 4, 3, 5, 1).reshape(count, rows * columns, -1)
        mask = torch.arange(self.most, device=images.device) < rows * columns
        return self.network(
            pixel_values=nn.functional.pad(patches, (0, 0, 0, self.most - rows * columns)),
            pixel_attention_mask=mask.int().expand(count, -1),
            spatial_shapes=torch.tensor([[rows, columns]]).expand(count, -1),
        )
