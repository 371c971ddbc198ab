"""The monitor's false alarms: python benchmarks/honest_callers.py [MODEL ...]"""

import sys
import time

import material
import numpy as np
import torch
from blacklight import Blacklight
from watched import Watched

import scoreguard
from scoreguard.images import harmless
from scoreguard.images.decode import Frame
from scoreguard.images.sources import open_images, open_training_images
from scoreguard.monitor.entries import Glimpse, noted

CALLERS, IMAGES_EACH, BURST = 5000, 100, 5
PHOTOGRAPHS = "nips2017", "imagenet-1000"


def changed(images, change):
    rng = np.random.default_rng(0)
    return np.stack([change(image, rng) for image in images])


def another_shot(image, rng):
    return harmless.change("noise", harmless.another_shot(image, rng), rng, varied=True)


def honest_callers(guard, name):
    """Each sends up to 100 images, drawn without replacement from what their kind has."""
    images, labels = (part.numpy() for part in material.held_out(name))
    clean = Watched.of(guard, images)
    noisy = changed(images[:1000], lambda image, rng: harmless.change("noise", image, rng))
    noisy = Watched.of(guard, noisy)
    bursts = Watched.of(guard, changed(images[: len(images) // 5].repeat(BURST, 0), another_shot))
    rng, predicted = np.random.default_rng(0), clean.verdicts.label
    leads = np.diff(np.sort(clean.verdicts.logits)[:, -2:])[:, 0]

    def some(rows, count=IMAGES_EACH):
        return rng.permutation(rows)[:count]

    def in_bursts():
        return (BURST * some(len(bursts) // BURST, 20)[:, None] + np.arange(BURST)).ravel()

    kinds = {
        "plain": (clean, lambda: some(len(clean))),
        "retries": (clean, lambda: some(len(clean), 8).repeat(rng.integers(1, 25, 8))),
        "bursts": (bursts, in_bursts),
        "one class": (clean, lambda: some(np.flatnonzero(predicted == rng.choice(predicted)))),
        "least sure tenth": (clean, lambda: some(np.argsort(leads)[: len(leads) // 10])),
        "misclassified": (clean, lambda: some(np.flatnonzero(predicted != labels))),
        "noisy camera": (noisy, lambda: some(len(noisy))),
    }
    for kind, (pool, draw) in kinds.items():
        monitor, count = scoreguard.Monitor(guard, max_entries=4000), -(-CALLERS // len(kinds))
        found = [pool.sent(monitor, draw(), str(caller)) for caller in range(count)]
        suspicious = np.concatenate([each.p_value for each in found]) <= 0.02
        row = {"alarmed": len(monitor.alarms()), "callers": count, "images": len(suspicious)}
        yield kind, row | {"suspicious": round(float(suspicious.mean()), 3)}


def false_repeats(guard, name):
    """Against CIFAR-10's training images and, for photographs, 1,500 others after those."""
    monitor, blacklight = scoreguard.Monitor(guard), Blacklight()
    past = [(open_training_images(material.SHARED / "data/cifar10"), Frame(3, 32, 32))]
    if name in material.PHOTO_MODELS:
        others = open_images(material.SHARED / "data/imagenet-1000")
        photos = others, material.image_set(name, material.NIPS_FITTING)
        past += [(each, guard.runner.frame) for each in photos]
    for batch in (batch for images, frame in past for batch in images.batches(frame, 500)):
        if batch.pixels.shape[1:] == guard.runner.frame.shape:
            list(map(blacklight.matches, batch.pixels))
        glimpses = [Glimpse().add(image) for image in batch.pixels]
        new = noted(glimpses, ["past"] * len(glimpses), False, time.time())
        monitor._history.extend(new.entries, time.time())
    fresh = (
        material.held_out(name)[0]
        if name in material.PHOTO_MODELS
        else material.tensors(name, range(2000, 6900))[0]
    )
    row = {"history": monitor.remembered, "fresh": len(fresh)}
    repeats = monitor.check(fresh, "fresh").repeat
    row |= {
        "repeats": int(repeats.sum()),
        "Blacklight": sum(map(blacklight.matches, fresh.numpy())),
    }
    if name not in material.PHOTO_MODELS:  # CIFAR-10's two splits share photographs. These do not.
        sets = (open_images(material.SHARED / "data" / each) for each in PHOTOGRAPHS)
        others = np.concatenate([each.read(range(1000), past[0][1]).pixels for each in sets])
        row["repeats of 2,000 other photographs"] = int(monitor.check(others, "other").repeat.sum())
    copies = changed(past[-1][0].read(range(500), past[-1][1]).pixels, another_shot)
    row["disguised copies found, of 500"] = int(monitor.check(copies, "copies").repeat.sum())
    return row


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:] or ("resnet20", "animals"):
        guards = material.both_guards(material.hardened_fit(name), name)
        rows = {"fresh images": false_repeats(guards["no copy"], name)}
        print(name, rows, flush=True)
        for kind, row in honest_callers(guards["hardened"], name):
            rows[kind] = row
            print(name, kind, row, flush=True)
        material.record(f"honest-callers-{name}", rows)
