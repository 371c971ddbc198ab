"""Attackers against a monitor, beside Blacklight: python benchmarks/probing.py [MODEL ...]"""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace

import attackers
import material
import numpy as np
import torch
from blacklight import Blacklight
from torch.nn import functional as F
from torchvision.transforms.functional import affine
from watched import Watched

import scoreguard
from scoreguard import attacks
from scoreguard.attacks.geometry import rounded
from scoreguard.attacks.target import margin
from scoreguard.errors import ModelError
from scoreguard.monitor.entries import Glimpse, noted

EPSILON = 8 / 255
SIZES = {"resnet20": (40, 10, 150), "animals": (10, 4, 60)}
"""Runs of each attack, runs of each disguise in the sweep, and the most queries of a run."""
LEAST = 20
"""A run goes on for so many queries even after its alarm."""


@dataclass(frozen=True, kw_only=True)
class FiniteDifferences(attacks.FixedBudgetAttack):
    """Signed steps along a gradient that is estimated from 20 scores (Ilyas et al., 2018)."""

    order, needs_gradients = np.inf, False

    def start(self, target, search):
        image = original = search.originals
        for _ in range(50):
            noise = target.noise(search, 10)
            probes = (image + torch.cat([noise, -noise]) * 2 / 255).clamp(0, 1)
            leads = margin(target.runner.logits(probes), search.goals.expand(20))
            slope = ((leads[:10] - leads[10:]).view(-1, 1, 1, 1) * noise).sum(dim=0)
            image = (image + slope.sign() * 2 / 255).clamp(original - EPSILON, original + EPSILON)
        return search.finished(image.clamp(0, 1), 1000)


ATTACKS = {
    "Square": attacks.Square(epsilon=EPSILON, steps=1000),
    "Boundary": attacks.Boundary(steps=1000),
    "HopSkipJump": attacks.HopSkipJump(steps=15),
    "finite differences": FiniteDifferences(epsilon=EPSILON),
}


def between(reach):
    return float(reach * (2 * torch.rand(()) - 1))


def usual(image, strength):
    """At strength 1: noise of 4/255, a shift of up to a sixteenth, and 10% of brightness."""
    reach = min(round(strength * image.shape[1] / 16), image.shape[1] // 2)
    top, left = torch.randint(2 * reach + 1, (2,))
    moved = F.pad(image, (reach,) * 4, "replicate")[:, top:, left:][
        :, : image.shape[1], : image.shape[2]
    ]
    return moved * (1 + between(min(0.1 * strength, 0.5))) + strength * 4 / 255 * torch.randn(
        image.shape
    )


def blotches(image, strength):
    """Noise of 4/255 at strength 1, at just the scale that the monitor compares."""
    coarse = torch.randn(1, 1, 10, 10)
    return image + strength * 4 / 255 * F.interpolate(coarse, image.shape[1:], mode="bicubic")[0]


def turned(image, strength):
    """At strength 1: up to 5 degrees, 5% of zoom, and a shift of a thirty-second."""
    shift = [round(between(strength * side / 32)) for side in image.shape[1:]]
    zoom = np.exp(between(0.05 * strength))
    return affine(image, between(5 * strength), shift, zoom, 0, 2, fill=0.5)


class Service:
    """The model behind a monitor. Until `open` is called it answers as the bare model does."""

    def __init__(self, guard):
        self.guard, self.original, self.disguise, self.strength = guard, None, usual, 0
        self.others = None
        self.model = scoreguard.Classifier(self, device="cpu", channels_last=False)
        self.model(torch.rand(guard.runner.frame.shape)[None])

    def open(self, original, label, most, adapts):
        self.original, self.label, self.most, self.adapts = original, label, most, adapts
        self.monitor, self.blacklight, self.rows = scoreguard.Monitor(self.guard), Blacklight(), []
        if self.others:
            self.monitor._history.extend(self.others.entries, time.time())

    def is_over(self):
        return len(self.rows) >= (LEAST if self.rows and self.rows[-1][0] else self.most)

    def dressed(self, image):
        return rounded(self.disguise(image, self.strength) if self.strength else image)

    def __call__(self, images):
        if self.original is None:
            images = torch.stack(list(map(self.dressed, images))) if self.strength else images
            return self.guard.runner.logits(images.to(self.guard.runner.device)).cpu()
        return torch.from_numpy(np.stack([self.answer(image) for image in images]))

    def answer(self, image):
        """An attacker who `adapts` is told of each repeat, and sends it again better disguised."""
        while True:
            if self.is_over():
                raise StopIteration
            verdict = self.monitor.check(sent := self.dressed(image), "attacker")[0]
            is_near = (sent - self.original).abs().max() <= EPSILON + 1e-6
            passes = verdict.label != self.label and not verdict.flagged
            matched = self.blacklight.matches(sent.numpy())
            self.rows.append((verdict.caller_alarm, passes and is_near, verdict.repeat, matched))
            if self.adapts:
                self.strength *= 1.5 if verdict.repeat else 0.95
            if not (self.adapts and verdict.repeat):
                return self.shown(verdict, passes and is_near)

    def shown(self, verdict, wins):
        """Square would stop at a wrong label. Until it wins, it sees the suspicion as a lead."""
        logits = verdict.logits.copy()
        if self.goes_on and verdict.label != self.label and not wins:
            logits[self.label] = logits.max() + 1e-3 * (1 + verdict.score)
        return logits


def first(hits):
    """Counted from 1, and infinite where there is none."""
    return int(np.argmax(hits)) + 1 if np.any(hits) else np.inf


def spread(firsts):
    return {"median": float(np.median(firsts)), "worst": float(max(firsts)), "runs": len(firsts)}


def runs(service, attack, victims, most, strength, adapts=False):
    found = []
    for image, label in zip(*victims, strict=True):
        service.strength = strength
        service.open(image, label, most, adapts)
        service.goes_on = isinstance(attack, attacks.Square)
        while not service.is_over():  # An attack that ends is started again.
            with suppress(ModelError):
                again = replace(attack, seed=len(service.rows))
                again(service.model, image[None], label[None], progress=False)
        found.append(np.array(service.rows).T)
    service.original = None
    alarms, wins, _, matches = ([first(run[column]) for run in found] for column in range(4))
    later = np.concatenate([run[2:, 1:LEAST] for run in found], axis=1)
    return {
        "alarm": spread([min(each, 1e9) for each in alarms]),
        "alarmed": int(np.isfinite(alarms).sum()),
        "won first": int(np.less(wins, alarms).sum()),
        "repeats": round(float(later[0].mean()), 3),
        "Blacklight matches": round(float(later[1].mean()), 3),
        "Blacklight ever": int(np.isfinite(matches).sum()),
        "queries": later.shape[1],
    }


def among_others(service, name, count, most):
    """With other callers' images in the history, `repeat` needs a closer match."""
    glimpses = [Glimpse().add(image) for image in material.held_out(name)[0][-400:].numpy()]
    service.others = noted(glimpses, ["others"] * len(glimpses), False, time.time())
    for title, attack in ATTACKS.items():
        row = runs(service, attack, material.correct(name, count), most, 0.5, adapts=True)
        yield f"{title}, adapting among {len(glimpses)} other queries", row
    service.others = None


def successes(service, victims, strength):
    """Of Square within 1,000 disguised queries, with no monitor in the way."""
    service.strength = strength
    images = ATTACKS["Square"](service.model, *victims, progress=False).images
    service.strength = 0
    return int((service(images).argmax(dim=1) != victims[1]).sum())


def transferred(guard, name):
    """Callers who send transferred attacks on different images, alone or among clean ones."""
    rng, rows = np.random.default_rng(0), {}
    clean = Watched.of(guard, material.held_out(name)[0][-1000:])
    for key, (levels, sources, _) in attackers.attacked(name).items():
        if not key[0].startswith("transfer") or "diverse" not in key[1]:
            continue
        both = clean.joined(Watched.of(guard, levels / 255))
        for one_in, share in ((1, 0.2), (3, 0.2), (10, 0.2), (10, 0.05)):
            firsts, count = [], min(len(sources) * one_in, len(clean))
            for _ in range(20):
                order = rng.permutation(len(clean))[:count]
                places = order[one_in - 1 :: one_in]
                places[:] = len(clean) + rng.permutation(len(sources))[: len(places)]
                monitor = scoreguard.Monitor(guard, honest_share=share)
                firsts.append(min(first(both.sent(monitor, order, "a").caller_alarm), 1e9))
            rows[f"{': '.join(key)}, one in {one_in} of {count}, share {share}"] = spread(firsts)
    return rows


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:] or SIZES:
        count, swept, most = SIZES[name]
        guard = material.both_guards(material.hardened_fit(name), name)["no copy"]
        service, rows = Service(guard), {}

        def note(title, row, rows=rows):
            rows[title] = row
            print(title, row, flush=True)

        for title, attack in ATTACKS.items():
            for kind, *how in (("plain", 0), ("disguised", 1), ("adapting", 0.5, True)):
                note(
                    f"{title}, {kind}",
                    runs(service, attack, material.correct(name, count), most, *how),
                )
        for title, row in among_others(service, name, count, most):
            note(title, row)
        victims = material.correct(name, swept)
        note("Square succeeds", successes(service, victims, 0))
        for service.disguise in (usual, blotches, turned):
            for strength in (1, 2, 4, 8):
                row = runs(service, ATTACKS["finite differences"], victims, most, strength)
                row["Square succeeds"] = successes(service, victims, strength)
                note(f"{service.disguise.__name__} at {strength}", row)
        for title, row in transferred(guard, name).items():
            note(title, row)
        material.record(f"probing-{name}", rows)
