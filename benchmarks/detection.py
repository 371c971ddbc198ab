"""Our detectors and the peers' on the standard suite.

python benchmarks/detection.py [--ours | --peers] [MODEL ...]
"""

import sys
import warnings
from functools import cached_property

import material
import numpy as np
import torch
from standard_suite import held_out_rows, suite

import scoreguard
from scoreguard.attacks.registry import from_settings
from scoreguard.detection.calibration import p_values
from scoreguard.evaluation.rates import auroc, mean_rate, rate
from scoreguard.images import harmless
from scoreguard.images.sources import open_training_images
from scoreguard.scores.table import ScoreTable
from scoreguard.views import view_logits

# The default mixture's attacks of each family, and the suite's.
FAMILIES = [
    (("fgsm",), ("FGSM 50%", "FGSM 8/255")),
    (("bim", "pgd"), ("BIM", "PGD 2/255", "PGD 8/255")),
    (("ddn",), ("CW", "CW 5", "Boundary")),
]
HARMLESS_IMAGES = 1000


class Trial:
    """One model's default fit, and the held-out images that every detector is judged on."""

    def __init__(self, name):
        self.name, run = name, material.default_fit(name)
        self.guard = scoreguard.load(run / "detector.safetensors", material.model_name(name))
        self.table, self.suite = ScoreTable.read(run / "scores.parquet"), suite(name)
        clean, _ = material.tensors(name, held_out_rows(name))
        self.images = {"clean": clean, **{k: v[0] / 255 for k, v in self.suite.items()}}
        rng = np.random.default_rng(0)
        for kind in ("noise", "jpeg"):
            changed = [harmless.change(kind, x, rng) for x in clean[:HARMLESS_IMAGES].numpy()]
            self.images[kind] = torch.from_numpy(np.stack(changed))
        self.rows = {}

    @cached_property
    def logits(self):
        return {
            title: view_logits(self.guard.runner, self.guard.transforms, images.numpy())
            for title, images in self.images.items()
        }

    def ours(self, table, method="views"):
        detector = material.detector(table, method)
        return {k: detector.suspicion(v) for k, v in self.logits.items()}, detector.calibration

    def judge(self, who, scores, calibration):
        self.report(who, {k: p_values(v, np.sort(calibration)) for k, v in scores.items()}, scores)

    def report(self, who, p, scores=None):
        sources = [positions.numpy() for _, positions, _ in self.suite.values()]
        row = self.rows[who] = {
            "mean": mean_rate([p[title] <= 0.05 for title in self.suite], sources),
            "mean at 1%": mean_rate([p[title] <= 0.01 for title in self.suite], sources),
            "AUROC": scores and np.mean([auroc(scores["clean"], scores[t]) for t in self.suite]),
            **{title: rate(values <= 0.05) for title, values in p.items()},
        }
        cells = [f"{k} {100 * v.rate:.1f}" for k, v in row.items() if k != "AUROC"]
        spread = f"{100 * row['mean'].low:.1f}-{100 * row['mean'].high:.1f}"
        print(f"{self.name} {who} ({spread}), AUROC {row['AUROC'] or 0:.3f}:", ", ".join(cells))


def our_methods(trial):
    table = trial.table
    print(trial.name, "views:", trial.guard.views)
    trial.judge("views", *trial.ours(table))
    # Views are chosen greedily, so the first is the one that --views 1 picks.
    trial.judge("one view", *trial.ours(table.with_views([0])))
    for method in ("paper", "margin"):
        trial.judge(method, *trial.ours(table, method))
    unseen = {}
    for prefixes, titles in FAMILIES:
        kept = np.array([not attack.startswith(prefixes) for attack in table.attack])
        scores, calibration = trial.ours(table[kept])
        unseen |= {title: p_values(scores[title], calibration) for title in titles}
    trial.report("family left out", unseen)


def feature_squeezing(trial):
    images = material.archive(material.FITTING)
    guard = scoreguard.fit(trial.guard.classifier, images, method="feature-squeezing", audit=False)
    print(trial.name, "squeezers:", guard.views)
    scores = {title: guard.check(images).score for title, images in trial.images.items()}
    trial.judge("feature-squeezing", scores, guard.detector.calibration)


def peers(trial):
    """The same fitting images, attacks and calibration images as ours."""
    import peer_detectors

    table, model = trial.table, material.module(trial.name)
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
    training = open_training_images(material.SHARED / "data/cifar10")
    known = training.read(range(5000), trial.guard.runner.frame)
    known = torch.from_numpy(known.pixels), torch.tensor(known.labels)
    calibration = images[table.source[table.part == "calibration"]]
    for who, score in [
        ("Mahalanobis", peer_detectors.mahalanobis(model, x, attacks, *known)),
        ("ART BinaryInputDetector", peer_detectors.binary_input_detector(x, attacks, sources)),
    ]:
        trial.judge(who, {k: score(v) for k, v in trial.images.items()}, score(calibration))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    names = [word for word in sys.argv[1:] if not word.startswith("--")]
    for name in names or ("resnet20", "resnet18", "resnet56", "imagenet"):
        trial = Trial(name)
        if "--peers" not in sys.argv:
            our_methods(trial)
        if "--ours" not in sys.argv and name != "imagenet":
            feature_squeezing(trial)
            peers(trial)
        material.record(f"detection-{name}", trial.rows)
