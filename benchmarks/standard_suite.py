"""Attack held-out images with the standard suite once, for every detector to face."""

import sys

import material
import numpy as np
import torch

from scoreguard import Classifier, attacks
from scoreguard.detection.splits import assign_parts
from scoreguard.scores.table import TEST

# Source images for: FGSM, the iterative attacks, Boundary.
SIZES = {"cifar": (600, 150, 30), "imagenet": (100, 20, 4)}
BOUNDARY_STEPS = 1000


def held_out_rows(name):
    """Images that fitting never saw. The ImageNet sample is fitted whole, so its test part."""
    if name != "imagenet":
        return np.array(material.HELD_OUT)
    return np.random.default_rng(0).permutation(np.flatnonzero(assign_parts(1000, 0.05, 0) == TEST))


def suite(name):
    """{attack: (successful 8-bit images, their positions among the held-out rows, yield)}"""
    path = material.WORK / f"suite-{name}.pt"
    if path.exists():
        return torch.load(path)
    one_step, iterative, walks = SIZES["imagenet" if name == "imagenet" else "cifar"]
    model = Classifier(material.model_name(name))
    images, labels = material.tensors(name, held_out_rows(name)[:one_step])
    right = (torch.from_numpy(model(images)).argmax(dim=1) == labels).nonzero()[:, 0]
    x, y = images[right], labels[right]
    short_bim = attacks.tune_epsilon(
        attacks.BIM(steps=20), model, x[:iterative], y[:iterative], success=0.93
    )
    plan = {
        "FGSM 50%": (attacks.tune_epsilon(attacks.FGSM(), model, x, y, success=0.5), one_step),
        "FGSM 8/255": (attacks.FGSM(epsilon=8 / 255), one_step),
        "BIM": (attacks.BIM(epsilon=short_bim.epsilon), iterative),
        "PGD 2/255": (attacks.PGD(epsilon=2 / 255), iterative),
        "PGD 8/255": (attacks.PGD(epsilon=8 / 255), iterative),
        "CW": (attacks.CarliniWagner(), iterative),
        "CW 5": (attacks.CarliniWagner(confidence=5), iterative),
        "Boundary": (attacks.Boundary(steps=BOUNDARY_STEPS), walks),
    }
    made = {}
    for title, (attack, count) in plan.items():
        result = attack(model, x[:count], y[:count], progress=False)
        success = float(result.success.float().mean())
        levels = (result.images[result.success] * 255).round().byte()
        made[title] = (levels, right[:count][result.success], success)
        print(
            f"{name} {title}: {attack}, succeeds on {success:.0%}, "
            f"median norm {result.norm.median():.4f}",
            flush=True,
        )
    material.WORK.mkdir(exist_ok=True)
    torch.save(made, path)
    return made


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        suite(model_name)
