"""APGD and Square beside AutoAttack: python benchmarks/autoattack_speed.py [MODEL ...]"""

import sys
import warnings
from dataclasses import replace

import material
import torch
import torchattacks
from attack_speed import Arena, verdict
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.square import SquareAttack

from scoreguard import attacks

IMAGES = {"resnet20": 128, "resnet18": 32}


def peers(model, attack, device):
    same = {"norm": "Linf", "eps": attack.epsilon}
    if isinstance(attack, attacks.Square):
        theirs = SquareAttack(model, n_queries=attack.steps, device=device, **same)
        other = torchattacks.Square(model, n_queries=attack.steps, **same)
    else:
        is_plain = attack.loss == "ce"
        kind = APGDAttack if is_plain else APGDAttack_targeted
        theirs = kind(model, n_iter=attack.steps, device=device, **same)
        other = (torchattacks.APGD if is_plain else torchattacks.APGDT)(
            model, steps=attack.steps, **same
        )
    return {"AutoAttack": theirs.perturb, "torchattacks": other}


def race(arena, attack, count):
    work = f"{getattr(attack, 'loss', attack.name)} {255 * attack.epsilon:.0f}"
    rows = arena.peers(work, peers(arena.model, attack, arena.images.device), count, torch.inf)
    ours = {"scoreguard": attack}
    if isinstance(attack, attacks.APGD):
        ours["scoreguard, whole runs"] = replace(attack, early_stop=False)
    for who, each in ours.items():
        row = arena.measure(work, who, arena.ours(each), count, torch.inf)
        verdict(row, min(rows, key=lambda peer: peer["seconds"]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or IMAGES:
        arena = Arena(name)
        # At 1/255 many images resist, so that a weaker attack shows.
        for attack in (
            attacks.APGD(epsilon=1 / 255, steps=50),
            attacks.APGD(epsilon=8 / 255, steps=50),
            attacks.APGD(epsilon=1 / 255, steps=20, loss="dlr"),
            attacks.Square(epsilon=8 / 255, steps=500),
        ):
            race(arena, attack, IMAGES[name])
        material.record(f"autoattack-speed-{name}", arena.rows)
