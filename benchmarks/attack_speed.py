"""Time our attacks and the peers' in turn: python benchmarks/attack_speed.py [MODEL ...]"""

import sys
import warnings
from functools import partial

import material
import peer_attacks
import torch

from scoreguard import Classifier, attacks
from scoreguard.models.context import choose_device

# Images for: few, many, Carlini-Wagner, Boundary. The peers' long attacks set the limits.
SIZES = {"resnet20": (8, 128, 24, 16), "resnet18": (8, 64, 6, 0), "imagenet": (2, 6, 0, 0)}
RADIUS = {"resnet20": 0.25, "resnet18": 0.5, "imagenet": 0.5}
STEPS = 20


class Arena:
    """One frozen model, its correctly classified images, and one yardstick for everyone."""

    def __init__(self, name):
        self.name, self.rows, self.calls = name, [], [0]
        device, calls = choose_device(None), self.calls
        self.model = material.module(name).to(device)
        self.model[0].register_forward_hook(
            lambda _, x, __: calls.__setitem__(0, calls[0] + len(x[0]))
        )
        rows = range(0, 1000, 40) if name == "imagenet" else material.HELD_OUT[:200]
        images, labels = (part.to(device) for part in material.tensors(name, rows))
        correct = self.model(images).argmax(dim=1) == labels
        self.images, self.labels = images[correct], labels[correct]
        sizes = (2, 3, 6) if name == "imagenet" else (32, 64, 128)
        self.batch_size = max(sizes, key=self._gradients_per_second)
        self.classifier, seconds = material.timed(self._set_up)
        print(f"\n{name}: peers' batch size {self.batch_size}; our one-off set-up {seconds:.1f} s")

    def _set_up(self):
        classifier = Classifier(self.model)
        attacks.PGD(steps=1)(classifier, self.images[:2], progress=False)
        return classifier

    def _gradients_per_second(self, size):
        batch = self.images[:size].clone().requires_grad_()
        return size / min(
            material.timed(lambda: self.model(batch).sum().backward())[1] for _ in range(3)
        )

    def measure(self, work, who, attack, count, order=2):
        images, labels = self.images[:count], self.labels[:count]
        self.calls[0] = 0
        attacked, seconds = material.timed(lambda: attack(images, labels).detach().cpu())
        queries = self.calls[0] / len(images)
        fooled = (self.model(attacked.to(images.device)).argmax(dim=1) != labels).cpu()
        norms = (attacked - images.cpu()).flatten(1).norm(order, dim=1)
        # A failure counts as infinitely far, so that giving up cannot lower the median.
        norm = float(
            norms.where(fooled, torch.inf).median()
            if work in ("CW", "Boundary")
            else norms.median()
        )
        success = float(fooled.float().mean())
        self.rows.append(
            {
                "model": self.name,
                "work": work,
                "who": who,
                "images": len(images),
                "seconds": seconds,
                "queries": queries,
                "success": success,
                "norm": norm,
            }
        )
        print(
            f"{work:9}{who:24}{len(images):4} images {seconds:7.2f} s "
            f"{queries:6.0f} queries {success:5.0%}  norm {norm:.4f}",
            flush=True,
        )
        return self.rows[-1]

    def ours(self, attack):
        return lambda x, y: attack(self.classifier, x, y, progress=False).images

    def peers(self, work, contestants, count, order=2):
        def batched(attack, x, y):
            parts = zip(x.split(self.batch_size), y.split(self.batch_size), strict=True)
            return torch.cat([attack(*part) for part in parts])

        return [
            self.measure(work, who, partial(batched, attack), count, order)
            for who, attack in contestants.items()
        ]


def verdict(ours, peer):
    print(f"  -> {ours['who']} is {peer['seconds'] / ours['seconds']:.1f}x {peer['who']}")


def fixed_budget(arena, count):
    radius = RADIUS[arena.name]
    for work, ours, peers, epsilon in [
        ("BIM", attacks.BIM, peer_attacks.bim, radius),
        ("PGD", attacks.PGD, peer_attacks.pgd, 2 / 255),
    ]:
        rows = arena.peers(work, peers(arena.model, epsilon, STEPS), count, ours.order)
        attack = arena.ours(ours(epsilon=epsilon, steps=STEPS, quantize=False))
        verdict(
            arena.measure(work, "scoreguard", attack, count, ours.order),
            min(rows, key=lambda row: row["seconds"]),
        )

    def tuned(x, y):
        attack = attacks.tune_epsilon(
            attacks.FGSM(quantize=False), arena.classifier, x, y, success=0.5
        )
        return arena.ours(attack)(x, y)

    sweep = partial(peer_attacks.fgsm_sweep, arena.model, batch_size=arena.batch_size, wanted=0.5)
    peer = arena.measure("FGSM", "Foolbox sweep", sweep, count, torch.inf)
    verdict(arena.measure("FGSM", "scoreguard", tuned, count, torch.inf), peer)


def carlini_wagner(arena, count):
    ours = arena.measure(
        "CW", "scoreguard", arena.ours(attacks.CarliniWagner(quantize=False)), count
    )
    rows = arena.peers("CW", peer_attacks.carlini_wagner(arena.model), count)
    rows = [row for row in rows if row["success"] >= ours["success"] - 0.01] or rows
    as_close = [row for row in rows if row["norm"] <= 1.05 * ours["norm"]]
    if not as_close:
        print("  No peer came within 5% of our norm; against the closest:")
    verdict(
        ours,
        min(as_close, key=lambda r: r["seconds"])
        if as_close
        else min(rows, key=lambda r: r["norm"]),
    )


def boundary(arena, count):
    """Lengthen our attacks until they match the norm of Foolbox's 5,000 steps."""
    (peer,) = arena.peers("Boundary", peer_attacks.boundary(arena.model, 5000), count)
    for make, lengths in [
        (attacks.Boundary, (1000, 1200, 1500, 2000, 3000, 5000)),
        (attacks.HopSkipJump, (12, 13, 14, 15, 16, 18, 22, 30, 50)),
    ]:
        for steps in lengths:
            attack = arena.ours(make(steps=steps, quantize=False))
            ours = arena.measure("Boundary", f"{make.name}, {steps} steps", attack, count)
            if ours["norm"] <= 1.05 * peer["norm"]:
                verdict(ours, peer)
                break


def main(names):
    warnings.simplefilter("ignore")
    for name in names or SIZES:
        torch.manual_seed(0)
        arena = Arena(name)
        few, many, minimal, walks = SIZES[name]
        for race, count in [
            (fixed_budget, few),
            (fixed_budget, many),
            (carlini_wagner, minimal),
            (boundary, walks),
        ]:
            if count:
                race(arena, count)
        material.record(f"attack-speed-{name}", arena.rows)


if __name__ == "__main__":
    main(sys.argv[1:])
