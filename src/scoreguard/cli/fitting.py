"""Commands that make a detector: demo, fit and calibrate."""

from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from scoreguard.cli import options as o
from scoreguard.cli.output import print_summary, say


def demo(
    out: Annotated[
        Path | None, Option(help="By default a new folder named scoreguard-demo.")
    ] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train a small network on digits, attack it, and show what a detector catches."""
    from scoreguard.pipeline.demo import run_demo

    fresh = (Path("scoreguard-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
    out = out or next(folder for folder in fresh if not folder.exists())
    print_summary(run_demo(out, seed=seed, device=device, overwrite=overwrite).metrics, out)


def fit(
    out: o.Folder,
    model: o.Model = None,
    data: o.Data = None,
    limit: o.Limit = None,
    method: Literal["views", "paper", "margin"] = "views",
    views: Annotated[str, Option(help="The most views to choose, or a list of their names.")] = "4",
    attacks: o.Attacks = None,
    adversarial: o.Adversarial = None,
    scores: o.Scores = None,
    fpr: Annotated[float, Option(help="The share of clean images that may be flagged.")] = 0.05,
    seed: o.Seed = 0,
    labels: o.Labels = True,
    audit: Annotated[bool, Option(help="Put a short audit in the report.")] = True,
    weights: o.Weights = None,
    preprocess: o.Preprocess = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    class_names: o.ClassNames = None,
    device: o.Device = None,
    ray: o.Ray = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Fit and calibrate a detector, and write it with its report. The same command resumes."""
    import scoreguard

    shared: dict[str, Any] = {
        "method": method,
        "fpr": fpr,
        "seed": seed,
        "out": out,
        "overwrite": overwrite,
    }
    if scores:
        o.refuse_with_scores(
            model=model, preprocess=preprocess, data=data, limit=limit, attacks=attacks, ray=ray
        )
        print_summary(scoreguard.fit_scores(scores, adversarial, **shared)[1], out)
        return
    o.required(data, "--data (or --scores)")
    guard = scoreguard.fit(
        o.classifier(model, weights, device, preprocess, mean, std, size, class_names),
        data,
        views=views,
        attacks=attacks,
        adversarial=adversarial,
        limit=limit,
        use_labels=labels,
        audit=audit,
        ray=ray,
        **shared,
    )
    print_summary(guard.metrics, out)


def calibrate(
    detector: o.DetectorFile,
    out: Annotated[Path, Option(help="The new detector file.")],
    model: o.Model = None,
    data: o.Data = None,
    scores: o.Scores = None,
    fpr: o.NewRate = None,
    limit: o.Limit = None,
    weights: o.Weights = None,
    preprocess: o.Preprocess = None,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Set a new threshold from fresh clean images. No attack runs."""
    from scoreguard.detection.detector import Detector
    from scoreguard.files import refuse_existing, refuse_inputs

    refuse_inputs([out], [detector, scores, data, model, weights])
    refuse_existing(out, overwrite=overwrite)
    if scores:
        o.refuse_with_scores(model=model, preprocess=preprocess, data=data, limit=limit)
        renewed = Detector.load(detector).calibrate(scores, fpr)
    else:
        o.required(data, "--data (or --scores)")
        renewed = (
            o.guard(detector, model, weights, device, preprocess)
            .calibrate(data, fpr, limit=limit)
            .detector
        )
    renewed.save(out, overwrite=overwrite)
    say(
        f"Calibrated on {len(renewed.calibration)} images "
        f"for {100 * renewed.fpr:g}% false alarms: {out}"
    )
