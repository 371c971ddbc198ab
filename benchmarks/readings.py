"""Files that services read in different ways: attacks caught, honest files flagged, and cost."""

import io
import sys

import numpy as np
import pyarrow.parquet as pq
import torch
from material import HELD_OUT, SHARED, default_fit, model_name, module, record, tensors, timed
from PIL import Image

import scoreguard
from scoreguard.images.decode import to_pillow
from scoreguard.images.sources import open_images

SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6


def saved(picture, format="PNG", **options):
    picture.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def with_alpha(picture, alpha):
    return saved(Image.merge("RGBA", (*picture.split(), alpha)))


def hidden_in_large(clean, attacked):
    """Bilinear resizing without antialiasing reads the four central pixels of each block."""
    large = np.array(clean.resize((256, 256), Image.Resampling.BICUBIC))
    large[3::8, 3::8] = large[3::8, 4::8] = large[4::8, 3::8] = large[4::8, 4::8] = attacked
    return saved(Image.fromarray(large))


def round_cornered(picture):
    inside = np.hypot(*np.mgrid[-15.5:16, -15.5:16]) < 18
    black_outside = Image.fromarray(np.asarray(picture) * inside[..., None])
    return with_alpha(black_outside, Image.fromarray(inside).convert("L"))


def panning(picture):
    frames = [np.pad(picture, [(0, 0), (step, 0), (0, 0)], "edge")[:, :32] for step in range(8)]
    return animation([Image.fromarray(frame) for frame in frames])


def animation(frames):
    return saved(frames[0], save_all=True, append_images=frames[1:])


ATTACKED = {
    "orientation": lambda clean, attacked: saved(attacked, exif=SIDEWAYS),
    "transparency": lambda clean, attacked: with_alpha(attacked, Image.new("L", (32, 32), 100)),
    "faint transparency": lambda _, attacked: with_alpha(attacked, Image.new("L", (32, 32), 240)),
    "second frame": lambda clean, attacked: animation([clean, attacked]),
    "resizing": hidden_in_large,
}


def show(results, title, guard, files):
    flagged = guard.check(files).flagged
    results[title] = {"flagged": float(flagged.mean()), "count": len(flagged)}
    print(f"{title}: {flagged.mean():.1%} of {len(flagged)}", flush=True)


def small(results):
    guard = scoreguard.load(
        default_fit("resnet20") / "detector.safetensors", model_name("resnet20")
    )
    images = tensors("resnet20", HELD_OUT[:1000])[0]
    clean = [to_pillow(image) for image in images.numpy()]
    for attack in (
        scoreguard.attacks.PGD(epsilon=4 / 255, steps=10, relative_step=0.25, random_start=False),
        scoreguard.attacks.CarliniWagner(),
    ):
        result = attack(guard.classifier, images[:200], progress=False)
        pairs = [
            (clean[i], to_pillow(result.images[i].numpy())) for i in np.flatnonzero(result.success)
        ]
        show(results, f"{attack.name}, plain", guard, [attacked for _, attacked in pairs])
        for kind, make in ATTACKED.items():
            show(results, f"{attack.name}, {kind}", guard, [make(*pair) for pair in pairs])
    honest = {
        "plain": map(saved, clean),
        "sideways": (saved(picture.rotate(90), exif=SIDEWAYS) for picture in clean),
        "transparent corners": map(round_cornered, clean),
        "eight panning frames": map(panning, clean),
        "five unrelated frames": (animation(clean[i : i + 5]) for i in range(0, 1000, 5)),
        "enlarged": (saved(picture.resize((256, 256))) for picture in clean),
    }
    for kind, files in honest.items():
        show(results, f"honest, {kind}", guard, list(files))
    files = list(map(saved, clean))
    seconds = min(timed(lambda: guard.check(files))[1] for _ in range(3))
    print(f"{len(files) / seconds:.0f} plain files a second")


def photographs(results):
    """A model that does not say how it resizes, fitted on one half and measured on the other."""
    table = pq.read_table(SHARED / "data/nips2017/test-00000-of-00001.parquet")
    files = [cell["bytes"] for cell in table["image"].to_pylist()]
    model = scoreguard.Classifier(module("imagenet"), size=128)
    guard = scoreguard.fit(
        model, files[:500], attacks="fgsm:2/255,pgd:4/255:steps=5", views=2, audit=False
    )
    shown = open_images(files[500:]).read(range(500), guard.runner.frame).pixels
    show(results, "photographs, first reading alone", guard, shown)
    show(results, "photographs", guard, files[500:])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    results = {}
    for part in (small, photographs):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part(results)
    record("readings", results)
