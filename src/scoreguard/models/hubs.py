"""Models from timm and Hugging Face, with the size, crop and statistics that they bring."""

from typing import Any

from PIL import Image

from scoreguard.errors import require
from scoreguard.models.loaded import Loaded


def load_timm(name: str, *, pretrained: bool) -> Loaded:
    return describe_timm(require("timm", "timm").create_model(name, pretrained=pretrained))


def describe_timm(network: Any) -> Loaded:
    data = require("timm.data", "timm")
    config = data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    names = network.pretrained_cfg.get("label_names")
    if not names and (subset := data.infer_imagenet_subset(network)):
        info = data.ImageNetInfo(subset)
        names = [f"{info.label_name_to_description(key)}, {key}" for key in info.label_names()]
    return Loaded(
        network,
        channels,
        (height, width),
        crop=None if config["crop_mode"] == "squash" else config["crop_pct"],
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        class_names=tuple(names) if names else None,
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
    processor = require("transformers", "hf").AutoImageProcessor.from_pretrained(
        network.name_or_path, trust_remote_code=False
    )
    short_side = processor.size.get("shortest_edge")
    size = (short_side or processor.size["height"], short_side or processor.size["width"])
    crop = None
    if getattr(processor, "do_center_crop", False):
        cropped = (processor.crop_size["height"], processor.crop_size["width"])
        crop, size = min(1.0, cropped[0] / size[0]), cropped
    elif short_side and short_side < 384:  # From 384 up, ConvNeXt's processor stretches instead.
        crop = getattr(processor, "crop_pct", None) or 1.0
    names = network.config.id2label
    return Loaded(
        network,
        getattr(network.config, "num_channels", 3),
        size,
        crop=crop,
        interpolation=Image.Resampling(int(processor.resample)).name.lower(),
        floors_crop=True,
        mean=tuple(processor.image_mean) if processor.do_normalize else None,
        std=tuple(processor.image_std) if processor.do_normalize else None,
        class_names=tuple(names[index] for index in sorted(names)),
    )
