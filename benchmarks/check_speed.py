"""What a check costs: python benchmarks/check_speed.py [MODEL ...] [--max-cost=N] [--files]"""

import shutil
import sys
from functools import partial

import material
import numpy as np
import torch
from PIL import Image

import scoreguard

ROUNDS, FILES = 5, 48


def in_turns(works):
    """The median seconds of each. They take turns, since a machine's speed drifts."""
    rounds = [[material.timed(work)[1] for work in works] for _ in range(1 + ROUNDS)]
    return np.median(rounds[1:], axis=0)


def arrays(name, guard):
    """Clean images that the fit never saw, against the bare model at its best batch size."""
    device, is_photo = guard.runner.device, name in material.PHOTO_MODELS
    scale = 1 if device.type == "cpu" else 4
    images = material.held_out(name)[0][: scale * (48 if is_photo else 500)]
    model, few = material.module(name).to(device), images[: 24 if is_photo else 100]

    @torch.no_grad()
    def bare(images, size):
        return [model(batch.to(device)).cpu() for batch in images.split(size)]

    sizes = [scale**2 * size for size in ((4, 16) if is_photo else (64, 256))]
    *models, check = in_turns(
        [*(partial(bare, images, n) for n in sizes), partial(guard.check, images)]
    )
    alone, singly = in_turns([partial(bare, few, 1), lambda: list(map(guard.check, few.split(1)))])
    return {
        "views": guard.views,
        "bare ms": 1000 * min(models) / len(images),
        "in batches": check / min(models),
        "bare ms, one image": 1000 * alone / len(few),
        "one image": singly / alone,
    }


def files(name, guard):
    """12-megapixel JPEG files: enlarged photographs with a sensor's grain, of a phone's size."""
    (folder := material.WORK / "photographs").mkdir(exist_ok=True)
    grain = np.random.default_rng(0).integers(0, 9, (3000, 4000, 1), dtype=np.uint8)
    for row, image in enumerate(material.tensors("imagenet", range(FILES // 4))[0]):
        small = Image.fromarray(image.mul(246).byte().permute(1, 2, 0).numpy())
        large = Image.fromarray(np.asarray(small.resize((4000, 3000))) + grain)
        large.save(first := folder / f"{row}.jpg", quality=92)
        for again in range(3):
            shutil.copy(first, folder / f"{row}-{again}.jpg")

    def pillow():
        for path in folder.iterdir():
            Image.open(path).convert("RGB")

    loop, check = 1000 * in_turns([pillow, partial(guard.check, folder)]) / FILES
    shutil.rmtree(folder)
    return {"Pillow ms": loop, "check ms": check}


if __name__ == "__main__":
    options = [word for word in sys.argv[1:] if word.startswith("--max-cost")]
    names = [word for word in sys.argv[1:] if not word.startswith("--")]
    for name in names or ("resnet20", "resnet18", "imagenet", "vit"):
        run = material.default_fit(name, *options)
        guard = scoreguard.load(run / "detector.safetensors", material.model_name(name))
        row = arrays(name, guard) | (files(name, guard) if "--files" in sys.argv else {})
        print(name, {k: round(float(v), 2) if k != "views" else v for k, v in row.items()})
        material.record(f"check-speed-{run.name}", row)
