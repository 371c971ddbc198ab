"""Whole jobs, their time and their memory: python benchmarks/pipeline_speed.py [PART ...]"""

import json
import shutil
import subprocess
import sys

import material
import torch

import scoreguard
from scoreguard.images.decode import encode


def quickest(work, repeats=3):
    return min(material.timed(work)[1] for _ in range(repeats))


def start_up():
    words = [sys.executable, "-m", "scoreguard", "--help"]
    print(f"--help: {quickest(lambda: subprocess.check_output(words), 5):.2f} s")
    print(
        "demo:",
        material.command(
            "demo", "--out", material.WORK / "demo", "--overwrite", stdout=subprocess.DEVNULL
        ),
    )


def fitting():
    """Each default fit beside that of version 0.2.0."""
    for name in ("resnet20", "resnet18", "imagenet"):
        material.released_fit(name), material.default_fit(name)


def papers_recipe():
    """Foolbox at the paper's settings on one batch for a few steps, scaled to 2,000 images."""
    import foolbox

    model = foolbox.PyTorchModel(material.module("resnet18"), (0, 1))
    images, labels = material.tensors("resnet18", range(64))
    kinds = foolbox.attacks
    starts = torch.stack([images[labels != label][0] for label in labels])
    starts = starts.where((model(starts).argmax(dim=1) != labels).view(-1, 1, 1, 1), 1 - images)
    plan = {
        "FGSM": (kinds.FGSM(), {"epsilons": 2 / 255}, 1),
        "BIM, 10 of 100 steps": (kinds.L2BasicIterativeAttack(steps=10), {"epsilons": 0.4}, 10),
        "CW, 1 of 9 rounds of 100 steps": (
            kinds.L2CarliniWagnerAttack(1, steps=100, initial_const=0.1),
            {"epsilons": None},
            9,
        ),
        "Boundary, 100 of 25,000 steps": (
            kinds.BoundaryAttack(steps=100),
            {"epsilons": None, "starting_points": starts},
            250,
        ),
    }
    total = 0
    for title, (attack, options, factor) in plan.items():
        _, seconds = material.timed(lambda a=attack, o=options: a(model, images, labels, **o))
        total += (scaled := seconds * factor * len(material.FITTING) / len(images))
        print(f"{title}: {seconds:.1f} s, scaled to {scaled / 60:.1f} min")
    material.default_fit("resnet18")
    ours = json.loads((material.WORK / "fit-resnet18.json").read_text())["results"]["seconds"]
    print(
        f"The paper's attacks alone: {total / 3600:.1f} h; "
        f"our whole fit: {ours:.0f} s; {total / ours:.0f}x"
    )


def memory():
    """Peak memory with ten times the images."""
    model, folder = material.model_name("resnet20"), material.WORK / "files"
    contents = [encode(x) for x in material.tensors("resnet20", range(1000))[0].numpy()]
    for count in (300, 3000):
        words = ["--data", material.SHARED / "data/cifar10", "--limit", count, "--overwrite"]
        words += ["--out", material.WORK / f"fit-{count}"]
        print(
            f"fit, {count} images:",
            material.command("fit", "--model", model, *words, stdout=subprocess.DEVNULL),
        )
    detector = material.WORK / "one-view.safetensors"
    images = material.archive(range(200))
    scoreguard.fit(model, images, views=["mirror"], attacks="fgsm", audit=False).save(
        detector, overwrite=True
    )
    folder.mkdir(exist_ok=True)
    for count in (5000, 50_000):
        for number in range(count):
            (folder / f"{number}.png").write_bytes(contents[number % 1000])
        words = [detector, folder, "--model", model, "--format", "json"]
        print(
            f"check, {count} files:", material.command("check", *words, stdout=subprocess.DEVNULL)
        )
    shutil.rmtree(folder)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("start_up", "fitting", "papers_recipe", "memory"):
        globals()[part]()
