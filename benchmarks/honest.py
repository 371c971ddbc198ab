"""Honest changes to held-out images, made once: python benchmarks/honest.py MODEL"""

import sys
import warnings

import material
import numpy as np
import torch
from joblib import Parallel, delayed

from scoreguard import Classifier
from scoreguard.images.decode import Frame, decode, encode
from scoreguard.images.sources import open_images

IMAGES = {"cifar": 500, "imagenet": 100}
CORRUPTIONS = [
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
]


def saved_as(images, format, quality):
    frame = Frame(*images.shape[1:])
    files = (encode(image, format, quality=quality) for image in images.numpy())
    return torch.from_numpy(np.stack([decode(file, frame) for file in files]))


def corrupted(images, kind):
    """At the package's mildest severity, which it sizes for photographs, not for 32 pixels."""
    warnings.simplefilter("ignore")
    from imagecorruptions import corrupt

    np.random.seed(0)  # noqa: NPY002 (the package draws from the global state)
    levels = (images * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    changed = np.stack([corrupt(image, 1, kind) for image in levels])
    return torch.from_numpy(changed).permute(0, 3, 1, 2)


@material.made_once
def changed(name):
    """{title: the 8-bit images that are correctly classified after that change}"""
    model, count = Classifier(material.model_name(name)), IMAGES.get(name, IMAGES["cifar"])
    images, labels = (part[:count] for part in material.held_out(name))
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    kinds = {f"noise {level}/255": (images + level / 255 * noise).clamp(0, 1) for level in (4, 8)}
    for codec in (("JPEG", 75), ("JPEG", 50), ("WEBP", 75), ("AVIF", 60)):
        kinds["{} {}".format(*codec)] = saved_as(images, *codec)
    kinds = {title: (each * 255).round().byte() for title, each in kinds.items()}
    results = Parallel(2)(delayed(corrupted)(images, kind) for kind in CORRUPTIONS)
    kinds |= dict(zip(CORRUPTIONS, results, strict=True))

    def correct(levels, labels):
        return levels[torch.from_numpy(model(levels)).argmax(dim=1) == labels]

    made = {title: correct(levels, labels) for title, levels in kinds.items()}
    if name == "imagenet":
        others = open_images(material.SHARED / "data/imagenet-1000")
        batch = others.read(range(0, 1000, 2), model.runner_for(others).frame)
        levels = torch.from_numpy(batch.pixels * 255).round().byte()
        made["other photographs"] = correct(levels, torch.tensor(batch.labels))
    return made


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        changed(model_name)
