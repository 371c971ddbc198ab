"""Commands that measure: attack, evaluate, compare, audit and reproduce."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from scoreguard.cli import options as o
from scoreguard.cli.output import print_summary, say
from scoreguard.errors import InputError
from scoreguard.records import from_json


def attack(
    new: o.NewModel,
    run: o.Run,
    attack: Annotated[
        str | None,
        Option(
            help="A name with settings, such as pgd:4/255:steps=10, or file.py:attack. "
            "By default pgd, or transfer with --surrogate."
        ),
    ] = None,
    surrogate: o.Surrogates = None,
    epsilon: Annotated[str | None, Option(help="The attack's budget, such as 8/255.")] = None,
    limit: o.Limit = None,
) -> None:
    """Write attacked images as PNG files that still fool the model when read back."""
    from scoreguard import write_attacked

    if new.hardened_model:
        raise InputError("--hardened-model has no use in this command; see audit")
    attack = attack or ("transfer" if surrogate else "pgd")
    images, attack = run.images, f"{attack}:epsilon={epsilon}" if epsilon else attack
    keywords = {"limit": limit, "surrogates": new.beside(surrogate), **run.keywords}
    records = write_attacked(new.described(), images, attack=attack, **keywords)
    fooled = sum(record["success"] for record in records)
    say(f"Fooled the model on {fooled} of {len(records)} correctly classified images: {run.out}")


def evaluate(
    saved: o.Saved,
    run: o.Run,
    attacks: o.Attacks = None,
    adversarial: o.Adversarial = None,
    surrogate: o.Surrogates = None,
    harmless: o.Harmless = None,
    min_detection: Annotated[
        float | None, Option(help="Exit with 1 if the worst attacker is caught less often.")
    ] = None,
    max_false_alarms: Annotated[
        float | None, Option(help="Exit with 1 if a larger share of clean images is flagged.")
    ] = None,
    limit: o.Limit = None,
    ray: o.Ray = None,
) -> None:
    """Measure a detector on new images, other attacks or your own attacked images."""
    from scoreguard import evaluate

    images, keywords = run.images, {"limit": limit, "ray": ray, **run.keywords}
    keywords["surrogates"] = saved.beside(surrogate)
    keywords |= {"min_detection": min_detection, "max_false_alarms": max_false_alarms}
    keywords["harmless"] = harmless
    metrics = evaluate(saved.guard(), images, attacks=attacks, adversarial=adversarial, **keywords)
    print_summary(metrics, run.out)
    raise Exit(any(not floor["is_met"] for floor in metrics.get("floors", ())))


def compare(
    first: Annotated[
        Path, Argument(help="The folder of a fit or an evaluation, or its metrics.json.")
    ],
    second: Annotated[Path, Argument(help="The run to judge against it.")],
    format: Literal["table", "json", "markdown"] = "table",
) -> None:
    """Set two runs side by side. Exit status: 1 if the second is worse beyond chance."""
    from scoreguard import compare
    from scoreguard.evaluation.comparison import Comparison
    from scoreguard.report.comparison import as_markdown, as_table

    result = compare(first, second)
    if format == "json":
        print(json.dumps(result, indent=1))
    else:
        say(*(as_table if format == "table" else as_markdown)(from_json(result, Comparison)))
    raise Exit(result["is_worse"])


def audit(
    saved: o.Saved,
    run: o.Run,
    limit: Annotated[int, Option(min=1, help="How many images to attack.")] = 100,
    epsilons: Annotated[str, Option(help="L-infinity budgets.")] = "1/255,2/255,4/255,8/255,16/255",
    steps: Annotated[int, Option(min=1, help="Steps for each attack at each budget.")] = 40,
    surrogate: o.Surrogates = None,
    harden: Annotated[
        str | None, Option(help="Images for the attacker's own hardened copy.")
    ] = None,
    harden_steps: o.HardenSteps = None,
) -> None:
    """Measure what an attacker who knows about the detector gets past it."""
    from scoreguard import audit
    from scoreguard.evaluation.metrics import Audit
    from scoreguard.report.text import audit_summary

    images, budgets = run.images, o.numbers(epsilons) or []
    keywords = {"harden": harden, "harden_steps": harden_steps, **run.keywords}
    keywords["surrogates"] = saved.beside(surrogate)
    result = audit(saved.guard(), images, epsilons=budgets, limit=limit, steps=steps, **keywords)
    say(*audit_summary(from_json(result, Audit)), f"Report: {run.out / 'audit.html'}")


def reproduce(
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("run-paper"),
    models: Annotated[str, Option(help="Which networks.")] = "vgg19_bn,googlenet,resnet18",
    weights: Annotated[
        Path | None, Option(help="A folder with NAME.safetensors or NAME.pt; the rest is trained.")
    ] = None,
    data: Annotated[str, Option(help="CIFAR-10: a folder, or cifar10 to download.")] = "cifar10",
    full: Annotated[
        bool, Option("--full", help="10,000 images and 25,000 Boundary steps.")
    ] = False,
    eight_bit: Annotated[
        bool, Option("--eight-bit", help="Make the attacks survive rounding to 8 bits.")
    ] = False,
    scores: Annotated[
        Path | None, Option(help="An earlier run's folder: only recompute its tables.")
    ] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Reproduce the paper's Tables 1 to 3 and Figure 1. The same command resumes."""
    from scoreguard import paper
    from scoreguard.paper.markdown import markdown
    from scoreguard.paper.results import Tables

    names = models.replace(",", " ").split()
    if scores:
        o.refuse_with_scores(weights=weights, full=full, eight_bit=eight_bit)
        result = paper.recompute(scores, out, models=names, overwrite=overwrite)
    else:
        result = paper.reproduce(
            out,
            names,
            data=data,
            weights=weights,
            scale=paper.Scale() if full else None,
            eight_bit=eight_bit,
            seed=seed,
            device=device,
            overwrite=overwrite,
        )
    say(*markdown(from_json(result, Tables)).splitlines(), "", f"Tables: {out / 'tables.md'}")
