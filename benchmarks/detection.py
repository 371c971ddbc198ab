"""Our detectors and the peers' against each attacker.

python benchmarks/detection.py [--ours] [MODEL ...]
"""

import sys
import warnings

import attackers
import honest
import material
import numpy as np
import torch

import scoreguard
from scoreguard.attacks.registry import from_settings
from scoreguard.detection.calibration import p_values
from scoreguard.evaluation.rates import mean_rate, rate
from scoreguard.images.sources import open_training_images
from scoreguard.report.wording import counted, percent
from scoreguard.scores.table import HARMLESS, ScoreTable

FEWEST_SUCCESSES = 50
"""An attack with fewer is shown, and left out of its attacker's mean."""


class Trial:
    """One model's default fit, and the held-out images that every detector is judged on."""

    def __init__(self, name):
        self.name, self.rows = name, {}
        self.guard, self.table = self.fitted()
        self.attacked = attackers.attacked(name)
        self.honest = {"clean": material.held_out(name)[0].mul(255).round().byte()}
        self.honest |= honest.changed(name)
        self.images = self.honest | {key: made[0] for key, made in self.attacked.items()}

    def fitted(self, *options):
        run = material.default_fit(self.name, *options)
        guard = scoreguard.load(run / "detector.safetensors", material.model_name(self.name))
        return guard, ScoreTable.read(run / "scores.parquet")

    def each(self, function):
        return {key: function(images / 255) for key, images in self.images.items() if len(images)}

    def observed(self, guard):
        return self.each(lambda images: guard.observer.pixels(guard.runner, images.numpy()))

    def ours(self, who, detector, observed):
        scores = {key: detector.suspicion(*seen) for key, seen in observed.items()}
        self.judge(who, scores, detector.calibration)

    def judge(self, who, scores, calibration):
        p = {key: p_values(values, np.sort(calibration)) for key, values in scores.items()}
        groups = {}
        for key, (images, _, _) in self.attacked.items():
            if len(images) >= FEWEST_SUCCESSES:
                groups.setdefault(key[0], []).append(key)
        groups |= {": ".join(key): [key] for key in self.attacked if key in p}
        caught = {title: self._caught(p, keys) for title, keys in groups.items()}
        alarms = {title: rate(p[title] <= 0.05) for title in self.honest if title in p}
        self.rows[who] = {"caught": caught, "false alarms": alarms}
        print(f"\n{self.name}, {who}: caught at 5% and 1% false alarms; fools and passes")
        for title, row in caught.items():
            cells = counted(row["5%"], 1), percent(row["1%"], 1), f"{row['through']:.1%}"
            print(f"  {title:52}", *(cell.rjust(16) for cell in cells))
        print("  False alarms:", ", ".join(f"{k} {counted(v, 1)}" for k, v in alarms.items()))

    def _caught(self, p, keys):
        sources = [self.attacked[key][1].numpy() for key in keys]
        rates = {f"{f:.0%}": mean_rate([p[k] <= f for k in keys], sources) for f in (0.05, 0.01)}
        attempts = [self.attacked[key][2] for key in keys]
        through = np.mean([(p[key] > 0.05).sum() for key in keys] / np.array(attempts))
        return rates | {"through": float(through), "attempts": sum(attempts)}


def our_methods(trial):
    guard, observed = trial.guard, trial.observed(trial.guard)
    print(trial.name, "views:", guard.views, "gates:", list(guard.detector.gates))
    trial.ours("default", guard.detector, observed)
    every = material.detector(trial.table, networks=guard.detector.networks, passes_on=1)
    trial.ours("no early exit", every, observed)
    # Views are chosen greedily, so the first is the one that --views 1 picks.
    one = material.detector(trial.table.with_views([0]), networks=guard.detector.networks)
    trial.ours("one view", one, observed)
    for method in ("paper", "margin"):
        trial.ours(method, material.detector(trial.table, method), observed)
    # Strong noise is fitted as clean only beside the texture gate.
    plain = trial.table[trial.table.attack != f"{HARMLESS}strong-noise"]
    trial.ours("scores alone", material.detector(plain), observed)


def feature_squeezing(trial):
    guard, _ = trial.fitted("--method=feature-squeezing")
    print(trial.name, "squeezers:", guard.views)
    trial.ours("feature-squeezing", guard.detector, trial.observed(guard))


def peers(trial):
    """The same fitting images, attacks and calibration images as ours."""
    import peer_detectors

    table, model = trial.table, material.module(trial.name).to(trial.guard.runner.device)
    images, labels = material.tensors(trial.name, material.FITTING)
    fitting = table[(table.part == "fit") & table.success]
    sources = fitting.source[fitting.is_clean]
    parts = [(images[sources], ["clean"] * len(sources), sources)]
    for name, settings in table.provenance.attacks.items():
        rows = fitting.source[fitting.attack == name]
        made = from_settings(settings)(
            trial.guard.classifier, images[rows], labels[rows], progress=False
        )
        kept = made.success.numpy()
        parts.append((made.images[kept], [name] * kept.sum(), rows[kept]))
    x, attacks, sources = (np.concatenate(column) for column in zip(*parts, strict=True))
    x = torch.from_numpy(x)
    calibration = images[table.source[table.part == "calibration"]]
    scores = {"ART BinaryInputDetector": peer_detectors.binary_input_detector(x, attacks, sources)}
    if trial.name == "resnet20":  # It takes five backward passes for each image.
        training = open_training_images(material.SHARED / "data/cifar10")
        known = training.read(range(5000), trial.guard.runner.frame)
        known = torch.from_numpy(known.pixels), torch.tensor(known.labels)
        scores["Mahalanobis"] = peer_detectors.mahalanobis(model, x, attacks, *known)
    for who, score in scores.items():
        trial.judge(who, trial.each(score), score(calibration))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    names = [word for word in sys.argv[1:] if not word.startswith("--")]
    for name in names or (*material.CIFAR_MODELS, "imagenet"):
        trial = Trial(name)
        has_peers = "--ours" not in sys.argv and name != "imagenet"
        for part in (our_methods, feature_squeezing, peers) if has_peers else (our_methods,):
            part(trial)
            trial.images = {k: v for k, v in trial.images.items() if k not in honest.CORRUPTIONS}
            material.record(f"detection-{name}", trial.rows)
