"""Commands that make a detector: demo, fit and calibrate."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any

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
    new: o.NewModel,
    run: o.Run,
    limit: o.Limit = None,
    method: Annotated[str, Option(help="views, paper, margin or feature-squeezing.")] = "views",
    views: Annotated[str, Option(help="How many to choose, or names and file.py:function.")] = "4",
    max_cost: Annotated[
        float | None,
        Option(help="The most a check may cost, in multiples of the model's time."),
    ] = None,
    attacks: o.Attacks = None,
    adversarial: o.Adversarial = None,
    surrogate: o.Surrogates = None,
    scores: o.Scores = None,
    fpr: Annotated[float, Option(help="The share of clean images that may be flagged.")] = 0.05,
    protect: Annotated[
        list[str] | None,
        Option(help="A class that an attacker wants to get out of. Repeat it for several."),
    ] = None,
    harmless: o.Harmless = None,
    texture: Annotated[bool, Option(help="Read the pixels too, not class scores alone.")] = True,
    harden: o.Harden = None,
    harden_steps: o.HardenSteps = None,
    harden_epsilon: Annotated[
        str | None, Option(help="The budget that the copy is trained against.")
    ] = None,
    audit: Annotated[bool, Option(help="Put a short audit in the report.")] = True,
    ray: o.Ray = None,
) -> None:
    """Fit and calibrate a detector, and write it with its report. The same command resumes."""
    import scoreguard

    on_images: Any = {"limit": limit, "attacks": attacks, "ray": ray, "max_cost": max_cost}
    on_images |= {"harden": harden, "harden_steps": harden_steps, "harmless": harmless}
    if harden_epsilon:
        on_images["harden_epsilon"] = o.number(harden_epsilon)
    keywords = {"method": method, "fpr": fpr, "adversarial": adversarial, **run.keywords}
    keywords["protect"] = protect
    if scores:
        o.refuse_with_scores(
            model=new.model,
            preprocess=new.preprocess,
            hardened_model=new.hardened_model,
            data=run.data,
            surrogate=surrogate,
            **on_images,
        )
        del keywords["use_labels"]
        return print_summary(scoreguard.fit_scores(scores, **keywords)[1], run.out)
    data = o.required(run.data, "--data (or --scores)")
    on_images |= {
        "surrogates": new.beside(surrogate),
        "texture": texture,
        "hardened_model": new.robust(),
    }
    guard = scoreguard.fit(new.described(), data, views=views, audit=audit, **on_images, **keywords)
    return print_summary(guard.metrics, run.out)


def calibrate(
    saved: o.Saved,
    out: Annotated[Path, Option(help="The new detector file.")],
    data: o.Data = None,
    scores: o.Scores = None,
    limit: o.Limit = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Set a new threshold from fresh clean images, and say what it catches. No attack runs."""
    from scoreguard.evaluation.outlook import outlook_of
    from scoreguard.files import refuse_existing, refuse_inputs
    from scoreguard.report.text import outlook_summary
    from scoreguard.report.wording import catches

    refuse_inputs(
        [out], [saved.path, scores, data, saved.model, saved.weights, saved.hardened_model]
    )
    refuse_existing(out, overwrite=overwrite)
    old = replace(saved, fpr=None)  # The new rate may need the new images.
    if scores:
        o.refuse_with_scores(model=saved.model, preprocess=saved.preprocess, data=data, limit=limit)
        renewed = old.detector().calibrate(scores, saved.fpr)
    else:
        o.required(data, "--data (or --scores)")
        renewed = old.guard().calibrate(data, saved.fpr, limit=limit).detector
    renewed.save(out, overwrite=overwrite)
    count = len(renewed.calibration)
    say(f"Calibrated on {count} images for {100 * renewed.fpr:g}% false alarms: {out}")
    point = outlook_of(renewed)
    say(catches(point), *outlook_summary(point))
