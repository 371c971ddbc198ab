"""Fitting and checking on scores, against scikit-learn: python benchmarks/score_speed.py"""

import subprocess

import material
import numpy as np
import torch
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.svm import SVC

from scoreguard import Classifier, attacks
from scoreguard.scores.table import ScoreTable

FITTING_IMAGES = 8000


def real_scores():
    """ResNet-20's logits for all 10,000 test images, clean and after FGSM at 2/255."""
    path = material.WORK / "logits.npy"
    if not path.exists():
        model = Classifier(material.model_name("resnet20"))
        images, labels = material.tensors("resnet20", range(10_000))
        attacked = attacks.FGSM(epsilon=2 / 255)(model, images, labels, progress=False)
        material.WORK.mkdir(exist_ok=True)
        np.save(path, torch.stack([torch.from_numpy(model(images)), attacked.logits]))
    return np.load(path)


def grid_search(rows, attacked, sources):
    """A coarse grid of 16 settings, then 9 around its best, with three folds on two cores."""

    def best(costs, gammas, refit):
        grid = {"C": costs, "gamma": gammas}
        search = GridSearchCV(SVC(), grid, cv=GroupKFold(3), n_jobs=2, refit=refit)
        return search.fit(rows, attacked, groups=sources)

    unit = 1 / rows.var(axis=0).sum()
    coarse = best([0.1, 1, 10, 100], unit * np.array([0.05, 0.3, 2, 12]), False).best_params_
    around = np.array([0.5, 1, 2])
    return best(coarse["C"] * around**2, coarse["gamma"] * around, True).best_estimator_


def against_scikit_learn(logits):
    source = np.tile(np.arange(10_000), 2)
    rows, attacked = logits.reshape(-1, 10), np.repeat([False, True], 10_000)
    fit = source < FITTING_IMAGES
    part = np.where(fit, "fit", "calibration")
    table = ScoreTable.of(rows[:, None], source, part, np.where(attacked, "fgsm", "clean"))
    ours, our_seconds = material.timed(lambda: material.detector(table, "paper"))
    theirs, seconds = material.timed(lambda: grid_search(rows[fit], attacked[fit], source[fit]))
    accuracy = ((ours.check(rows[~fit]).score > 0) == attacked[~fit]).mean()
    print(
        f"Search and fit, {fit.sum()} rows: {our_seconds:.1f} s against {seconds:.0f} s, "
        f"{seconds / our_seconds:.0f}x; accuracy {accuracy:.2%} against "
        f"{theirs.score(rows[~fit], attacked[~fit]):.2%}"
    )
    for count in (1000, 100_000):
        many = np.resize(rows, (count, 10))
        _, our_seconds = material.timed(lambda many=many: ours.check(many))
        _, seconds = material.timed(lambda many=many: theirs.decision_function(many))
        print(
            f"Check {count} rows: {our_seconds:.3f} s against {seconds:.2f} s, "
            f"{seconds / our_seconds:.0f}x"
        )


def a_million_rows(logits):
    rng, paths = (
        np.random.default_rng(0),
        [material.WORK / f"{n}.npy" for n in ("clean", "attacked")],
    )
    for path, rows in zip(paths, logits, strict=True):
        np.save(path, np.tile(rows, (50, 1)) + rng.normal(0, 0.1, (500_000, 10)).astype(np.float32))
    out = material.WORK / "fit-million"
    words = ["--scores", paths[0], "--adversarial", paths[1], "--out", out, "--overwrite"]
    print(
        "fit --scores, a million rows:", material.command("fit", *words, stdout=subprocess.DEVNULL)
    )
    words = [out / "detector.safetensors", "--scores", out / "scores.parquet", "--format", "csv"]
    print(
        "check --scores, a million rows:",
        material.command("check", *words, stdout=subprocess.DEVNULL),
    )


if __name__ == "__main__":
    scores = real_scores()
    a_million_rows(scores)
    against_scikit_learn(scores)
