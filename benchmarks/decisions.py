"""What a decision rests on.

python benchmarks/decisions.py [protect] [low_rate] [harmless] [seeds]
"""

import sys
from itertools import permutations

import attackers
import honest
import material
import numpy as np
import torch
from rare_classes import MODELS, drawn, one_logit

import scoreguard
from scoreguard import attacks
from scoreguard.evaluation.rates import mean_rate, rate
from scoreguard.report.wording import counted

NAME, QUIET = "resnet20", {"audit": False, "progress": False}


def shown(title, rates):
    print(title, *(f"  {key}: {counted(each, 1)}" for key, each in rates.items()), sep="\n")
    return rates


def protect():
    """One logit for a class that is a tenth of the images. The surrogate is the other network."""
    images, labels = material.tensors(NAME, range(6900))
    for name, other in permutations(("resnet20", "resnet56")):
        is_rare = (labels == MODELS[name]).numpy()
        model, surrogate = (
            scoreguard.Classifier(one_logit(n, MODELS[name])) for n in (name, other)
        )
        rows = drawn(is_rare, np.arange(2500), 2000, 0.1)
        guard = scoreguard.fit(model, images[rows], is_rare[rows] * 1, fpr=0.01, protect=1, **QUIET)
        guards = {
            "as fitted": guard,
            "calibrated": guard.calibrate(images[2500:4500], progress=False),
        }
        fresh, made = np.arange(2500, 6900), {}
        victims = images[fresh[is_rare[fresh]]]
        for title, (attack, count) in {
            "FGSM 8/255": (attacks.FGSM(epsilon=8 / 255), 400),
            "Transfer 8/255": (attacks.Transfer(surrogate), 200),
            "Transfer 4/255": (attacks.Transfer(surrogate, epsilon=4 / 255), 200),
            "PGD 8/255": (attacks.PGD(epsilon=8 / 255), 80),
            "Carlini-Wagner": (attacks.CarliniWagner(), 80),
        }.items():
            result = attack(model, victims[:count], np.ones(count, int), progress=False)
            made[title] = result.images[result.success]
        for how, each in guards.items():
            given = made | {"false alarms": images[4500:]}
            rates = {title: rate(each.check(x).flagged) for title, x in given.items()}
            yield f"{name}, {how}", shown(f"{name}, {how}", rates)


def low_rate():
    """Fitted on 5,100 images and calibrated on 4,200. The attacks are on 700 others."""
    model, surrogate = material.model_name(NAME), material.model_name("resnet56")
    run = material.WORK / "low-rate"
    if not (run / "detector.safetensors").exists():
        fitting = material.tensors(NAME, [*material.FITTING, *range(6900, 10_000)])
        scoreguard.fit(model, *fitting, fpr=0.001, surrogates=surrogate, out=run, **QUIET)
    guard = scoreguard.load(run / "detector.safetensors", model)
    guard, groups = guard.calibrate(material.tensors(NAME, range(2700, 6900))[0]), {}
    for (attacker, _), (levels, sources, _) in attackers.attacked(NAME).items():
        groups.setdefault(attacker, []).append((guard.check(levels).flagged, sources.numpy()))
    rates = {who: mean_rate(*zip(*each, strict=True)) for who, each in groups.items()}
    yield "caught", shown("At 0.1%", rates)
    fresh = scoreguard.evaluate(
        guard, *material.tensors(NAME, range(2000, 2700)), surrogates=surrogate, progress=False
    )
    for title, point in (
        ("printed", scoreguard.outlook(guard)),
        ("fresh", fresh["operating_points"][-1]),
    ):
        print(title, {k: (round(v["rate"], 3), v["count"]) for k, v in point["attackers"].items()})
        yield title, point


def harmless(kind="elastic_transform"):
    """The corruption that is flagged most, on 1,000 other images than the clean ones."""
    given, fresh = (
        honest.corrupted(material.tensors(NAME, rows)[0], kind)
        for rows in (range(4000, 5000), range(5000, 6000))
    )
    model, fitting = material.model_name(NAME), material.fitting_file(NAME)
    guard = scoreguard.fit(model, fitting, harmless=given, **QUIET)
    yield kind, shown(kind, {"fresh": rate(guard.check(fresh).flagged)})
    both = {"without": guard.metrics["without_harmless"], "with": guard.metrics["methods"]["views"]}
    for title, each in both.items():
        rates = {who: found["detection_rate"] for who, found in each["attackers"].items()}
        rates |= {"clean": each["false_alarm_rate"], "harmless": each["false_alarms_after"]["own"]}
        print(title, {k: (round(v["rate"], 3), v["count"]) for k, v in rates.items()})
        yield title, rates


def seeds(count=7):
    """Default fits on 1,000 images, each against each, and against one view of scores alone."""

    def fit(seed, *options):
        given = "--limit", 1000, "--seed", seed, "--no-audit", *options
        return material.fit_once("".join(map(str, ("seed-", seed, *options))), NAME, *given)

    runs, weak = list(map(fit, range(count))), fit(count, "--no-texture", "--views=1")
    worse = {
        "another seed fails": [scoreguard.compare(*pair) for pair in permutations(runs, 2)],
        "the weak detector fails": [scoreguard.compare(run, weak) for run in runs],
    }
    rates = {key: rate(np.array([c["is_worse"] for c in each])) for key, each in worse.items()}
    yield "compare", shown("compare", rates)


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (protect, low_rate, harmless, seeds)}
    for title in sys.argv[1:] or parts:
        material.record(f"decisions-{title}", dict(parts[title]()))
