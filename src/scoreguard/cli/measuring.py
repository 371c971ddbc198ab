"""Commands that put a classifier or a detector to the test: attack, evaluate, audit, reproduce."""

from pathlib import Path
from typing import Annotated

from typer import Option

from scoreguard.cli import options as o
from scoreguard.cli.output import print_summary, say


def attack(
    out: o.Folder,
    model: o.Model = None,
    data: o.Data = None,
    attack: Annotated[
        str,
        Option(
            help="fgsm, bim, pgd, cw, ddn, boundary or hsj, with settings as in pgd:4/255:steps=10."
        ),
    ] = "pgd",
    epsilon: Annotated[
        str | None, Option(help="The budget of fgsm, bim or pgd, such as 8/255.")
    ] = None,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    labels: o.Labels = True,
    weights: o.Weights = None,
    preprocess: o.Preprocess = None,
    mean: o.Mean = None,
    std: o.Std = None,
    size: o.Size = None,
    class_names: o.ClassNames = None,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Write attacked images as PNG files that still fool the model when read back."""
    import scoreguard

    o.required(data, "--data")
    records = scoreguard.write_attacked(
        o.classifier(model, weights, device, preprocess, mean, std, size, class_names),
        data,
        out,
        f"{attack}:epsilon={epsilon}" if epsilon else attack,
        limit=limit,
        seed=seed,
        use_labels=labels,
        overwrite=overwrite,
    )
    fooled = sum(record["success"] for record in records)
    say(f"Fooled the model on {fooled} of {len(records)} correctly classified images: {out}")


def evaluate(
    detector: o.DetectorFile,
    out: o.Folder,
    model: o.Model = None,
    data: o.Data = None,
    attacks: o.Attacks = None,
    adversarial: o.Adversarial = None,
    limit: o.Limit = None,
    fpr: o.NewRate = None,
    seed: o.Seed = 0,
    labels: o.Labels = True,
    weights: o.Weights = None,
    preprocess: o.Preprocess = None,
    device: o.Device = None,
    ray: o.Ray = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Measure a detector on new images, other attacks or your own attacked images."""
    import scoreguard

    o.required(data, "--data")
    metrics = scoreguard.evaluate(
        o.guard(detector, model, weights, device, preprocess, fpr),
        data,
        attacks=attacks,
        adversarial=adversarial,
        limit=limit,
        seed=seed,
        use_labels=labels,
        out=out,
        overwrite=overwrite,
        ray=ray,
    )
    print_summary(metrics, out)


def audit(
    detector: o.DetectorFile,
    out: o.Folder,
    model: o.Model = None,
    data: o.Data = None,
    limit: Annotated[int, Option(min=1, help="How many images to attack.")] = 100,
    epsilons: Annotated[str, Option(help="L-infinity budgets.")] = "1/255,2/255,4/255,8/255,16/255",
    steps: Annotated[int, Option(min=1, help="Steps for each attack at each budget.")] = 40,
    seed: o.Seed = 0,
    labels: o.Labels = True,
    weights: o.Weights = None,
    preprocess: o.Preprocess = None,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Measure what an attacker who knows about the detector gets past it."""
    import scoreguard
    from scoreguard.report.wording import audit_summary

    o.required(data, "--data")
    result = scoreguard.audit(
        o.guard(detector, model, weights, device, preprocess),
        data,
        epsilons=o.numbers(epsilons) or [],
        limit=limit,
        steps=steps,
        seed=seed,
        use_labels=labels,
        out=out,
        overwrite=overwrite,
    )
    say(*audit_summary(result), f"Report: {out / 'audit.html'}")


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
    say(*markdown(result).splitlines(), "", f"Tables: {out / 'tables.md'}")
