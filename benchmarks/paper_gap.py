"""What moves the paper's figures, one cause at a time. Name experiments to run only those."""

import sys
from pathlib import Path

import numpy as np
from material import image_set, model_name, record, tensors

from scoreguard import Classifier, attacks
from scoreguard.detection.methods import BASELINES, METHODS
from scoreguard.detection.svm import Tuning
from scoreguard.detection.training import in_blocks
from scoreguard.paper.published import ATTACK_RESULTS, ATTACKS, NETWORKS, PAIRS
from scoreguard.paper.tables import balanced
from scoreguard.scores.table import ScoreTable

COMMITTED = Path(__file__).parents[1] / "reproduction"


def committed(name):
    return ScoreTable.read(COMMITTED / name / "scores.parquet")


def attacked(name, count, chosen):
    """A score table of the first `count` test images, of which every fifth is for testing."""
    model, (images, labels) = Classifier(model_name(name)), tensors(name, range(count))
    logits = {"clean": model.runner_for(image_set(name)).logits(images)}
    logits |= {
        row: how(model, images, labels, progress=False).logits for row, how in chosen.items()
    }
    sources = np.arange(count)
    parts = np.where(sources % 5, "fit", "test")
    return ScoreTable.join(
        [ScoreTable.of(z[:, None].numpy(), sources, parts, row) for row, z in logits.items()]
    )


def accuracies(table, rows, share=1, methods=("margin", "paper")):
    """Each method's mean accuracy over `rows`, fitted on a share of the fitting images."""
    found = {method: [] for method in methods}
    for row in rows:
        mixed = balanced(table, row.split("+"))
        test, fit = mixed[mixed.part == "test"], mixed[mixed.part == "fit"]
        sources = np.random.default_rng(0).permutation(np.unique(fit.source))
        fit = fit[np.isin(fit.source, sources[: round(share * len(sources))])]
        for method in methods:
            features, rule = METHODS[method].train(fit, Tuning(for_accuracy=True))
            called = rule(in_blocks(features, test.logits)) > 0
            found[method].append(np.mean(called == test.is_attacked))
    return {method: round(100 * float(np.mean(each)), 1) for method, each in found.items()}


def fewer():
    """The committed tables, fitted on fewer images."""
    return {
        name: {share: accuracies(committed(name), ATTACKS + PAIRS, share) for share in (0.25, 0.5)}
        for name in NETWORKS
    }


def minimal():
    """Carlini-Wagner's scores are much like Boundary's, so fit them on as few images."""
    return {n: accuracies(committed("resnet18"), ["CW"], n / 1600) for n in (160, 320, 1600)}


def more():
    """ResNet18 on all 10,000 images, with the run's budgets. BIM is cut short to save time."""
    tuned = committed("resnet18").provenance.attacks
    chosen = {
        "FGSM": attacks.FGSM(epsilon=tuned["FGSM"]["epsilon"], quantize=False),
        "BIM": attacks.BIM(epsilon=tuned["BIM"]["epsilon"], steps=10, quantize=False),
    }
    table = attacked("resnet18", 10_000, chosen)
    return {row: {n: accuracies(table, [row], n / 8000) for n in (1600, 8000)} for row in chosen}


def stronger():
    """ResNet18 under the FGSM steps that the paper's checkpoints needed for 50% success."""
    steps = {name: ATTACK_RESULTS[name, "FGSM"][1] / 3072**0.5 for name in ("resnet18", "vgg19_bn")}
    chosen = {name: attacks.FGSM(epsilon=step, quantize=False) for name, step in steps.items()}
    table = attacked("resnet18", 2000, chosen)
    return {f"{255 * step:.1f}/255": accuracies(table, [name]) for name, step in steps.items()}


def rounding():
    """ResNet18 with 8-bit attacks, against as many images of the run in floating point."""
    whole = committed("resnet18")
    sources = np.random.default_rng(0).permutation(np.unique(whole.source))[:1000]
    tables = {"float": whole[np.isin(whole.source, sources)], "8-bit": committed("8-bit/resnet18")}
    rows = {**{row: [row] for row in ATTACKS}, "pairs": PAIRS}
    return {
        kind: {name: accuracies(table, some, methods=BASELINES) for name, some in rows.items()}
        for kind, table in tables.items()
    }


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (fewer, minimal, more, stronger, rounding)}
    for name in sys.argv[1:] or experiments:
        print(name, results := experiments[name](), flush=True)
        record(f"paper-{name}", results)
