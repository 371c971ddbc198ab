"""Attack held-out images once, for every detector to face: python benchmarks/attackers.py MODEL"""

import sys
from dataclasses import replace

import material
import torch
from honest import saved_as

from scoreguard import Classifier, attacks

STANDARD = "standard"
IMAGENET_SURROGATES = {
    "resnet50": "timm:resnet50.a1_in1k",
    "vit": material.VIT,
}
# How many correctly classified images each kind of attack gets. Short is at most 20 steps.
SIZES = {
    "cifar": {"one step": 600, "transfer": 200, "short": 100, "long": 100, "walks": 60},
    "animals": {"one step": 300, "transfer": 200, "short": 100, "long": 60, "walks": 0},
    "imagenet": {"one step": 200, "transfer": 100, "short": 60, "long": 0, "walks": 0},
}
QUERY_STEPS = 1000


def standard_suite(model, x, y, sizes):
    one_step, short, long = sizes["one step"], sizes["short"], sizes["long"]
    short_bim = attacks.tune_epsilon(attacks.BIM(steps=20), model, x[:50], y[:50], success=0.93)
    return {
        "FGSM 50%": (attacks.tune_epsilon(attacks.FGSM(), model, x, y, success=0.5), one_step),
        "FGSM 8/255": (attacks.FGSM(epsilon=8 / 255), one_step),
        "BIM": (attacks.BIM(epsilon=short_bim.epsilon), long),
        "PGD 2/255": (attacks.PGD(epsilon=2 / 255), short),
        "PGD 8/255": (attacks.PGD(epsilon=8 / 255), short),
        "CW": (attacks.CarliniWagner(), long),
        "CW 5": (attacks.CarliniWagner(confidence=5), long),
        "Boundary": (attacks.Boundary(steps=QUERY_STEPS), sizes["walks"]),
    }


def surrogates(name):
    if name == "animals":
        return {"resnet18": f"{material.ANIMALS}:resnet18"}
    others = {each: material.model_name(each) for each in material.CIFAR_MODELS if each != name}
    return IMAGENET_SURROGATES if name == "imagenet" else others


def plan(name, model, x, y, sizes):
    """{attacker: {title: (attack, images)}}"""
    transferred, long, walks = sizes["transfer"], sizes["long"], sizes["walks"]
    levels = (8, 16) if name in material.PHOTO_MODELS else (4, 8)
    found = {}
    for other, path in surrogates(name).items():
        diverse = attacks.Transfer(Classifier(path))
        found[f"transfer from {other}"] = {
            f"{level}/255, {kind}": (replace(attack, epsilon=level / 255), transferred)
            for level in levels
            for kind, attack in {"plain": replace(diverse, diversity=0), "diverse": diverse}.items()
        }
    return found | {
        "input-diverse": {"8/255": (attacks.Momentum(mirror=True), sizes["short"])},
        "APGD": {
            f"{loss} {level}/255": (attacks.APGD(epsilon=level / 255, loss=loss), long)
            for loss in (("ce",) if name == "animals" else ("ce", "dlr"))
            for level in (4, 8)
        },
        "Square": {"8/255": (attacks.Square(steps=QUERY_STEPS), long if walks else 0)},
        "HopSkipJump": {"": (attacks.HopSkipJump(steps=15), walks)},
        "patch": {"5%": (attacks.Patch(), long)},
        STANDARD: standard_suite(model, x, y, sizes),
    }


@material.made_once
def attacked(name):
    """{(attacker, title): (successful 8-bit images, their held-out rows, attempts)}"""
    model, sizes = Classifier(material.model_name(name)), SIZES.get(name, SIZES["cifar"])
    images, labels = material.held_out(name)
    right = (torch.from_numpy(model(images)).argmax(dim=1) == labels).nonzero()[
        : sizes["one step"], 0
    ]
    x, y, made = images[right], labels[right], {}

    def keep(key, images):
        fools = torch.from_numpy(model(images)).argmax(dim=1) != y[: len(images)]
        made[key] = (images[fools] * 255).round().byte(), right[: len(images)][fools], len(images)
        print(name, *key, f"succeeds on {fools.sum()} of {len(images)}", flush=True)

    for attacker, each in plan(name, model, x, y, sizes).items():
        for title, (attack, count) in each.items():
            if not count:
                continue
            images = attack(model, x[:count], y[:count], progress=False).images
            keep((attacker, title), images)
            if name == "imagenet" and attacker.startswith("transfer"):
                keep((f"{attacker}, JPEG 85", title), saved_as(images, "JPEG", 85))
    return made


if __name__ == "__main__":
    for model_name in sys.argv[1:]:
        attacked(model_name)
