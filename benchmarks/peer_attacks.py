"""The peers' attacks, each as a function from a batch of images and labels to attacked images."""

import importlib
import sys
from functools import partial
from unittest.mock import MagicMock

import foolbox
import torch
import torchattacks
from art.attacks import evasion
from art.estimators.classification import PyTorchClassifier

# adv-lib imports visdom for live plots, which no attack here draws, and which no longer builds.
sys.modules.setdefault("visdom", MagicMock())
adv_lib = importlib.import_module("adv_lib.attacks")


def _foolbox(model, attack, epsilon):
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=next(model.parameters()).device)
    return lambda x, y: attack(wrapped, x, y, epsilons=epsilon)[1]


def _art(model, make, **settings):
    def attack(x, y):
        classes = model(x[:1]).shape[1]
        wrapped = PyTorchClassifier(
            model, torch.nn.CrossEntropyLoss(), tuple(x.shape[1:]), classes, clip_values=(0, 1)
        )
        made = make(wrapped, batch_size=len(x), verbose=False, **settings)
        return torch.from_numpy(made.generate(x.cpu().numpy(), y.cpu().numpy())).to(x.device)

    return attack


def bim(model, epsilon, steps):
    step = 0.2 * epsilon
    fool = foolbox.attacks.L2BasicIterativeAttack(steps=steps, random_start=True)
    art = {"norm": 2, "eps": epsilon, "eps_step": step, "max_iter": steps, "num_random_init": 1}
    return {
        "Foolbox": _foolbox(model, fool, epsilon),
        "torchattacks": torchattacks.PGDL2(model, epsilon, step, steps),
        "ART": _art(model, evasion.ProjectedGradientDescent, **art),
    }


def pgd(model, epsilon, steps):
    step = 2.5 * epsilon / steps
    fool = foolbox.attacks.LinfPGD(abs_stepsize=step, steps=steps)
    art = {"eps": epsilon, "eps_step": step, "max_iter": steps, "num_random_init": 1}
    return {
        "Foolbox": _foolbox(model, fool, epsilon),
        "torchattacks": torchattacks.PGD(model, epsilon, step, steps),
        "adv-lib": lambda x, y: adv_lib.pgd_linf(
            model, x, y, epsilon, steps=steps, absolute_step_size=step
        ),
        "ART": _art(model, evasion.ProjectedGradientDescent, **art),
    }


def carlini_wagner(model):
    """A short and a long setting of the two peers that search on c, and the others' defaults."""
    fool = foolbox.attacks.L2CarliniWagnerAttack
    library = partial(adv_lib.carlini_wagner_l2, model)
    short = {"binary_search_steps": 4, "initial_const": 0.01}
    return {
        "Foolbox 9 x 100": _foolbox(model, fool(steps=100), None),
        "Foolbox 4 x 50": _foolbox(model, fool(steps=50, stepsize=0.003, **short), None),
        "adv-lib 9 x 100": partial(library, max_iterations=100),
        "adv-lib 4 x 50": partial(library, max_iterations=50, learning_rate=0.003, **short),
        "torchattacks": torchattacks.CW(model),
        "ART 5 x 10": _art(model, evasion.CarliniL2Method, binary_search_steps=5),
    }


def boundary(model, steps):
    # One failed start aborts Foolbox's batch, so it starts from an image of another class.
    def attack(x, y):
        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=x.device)
        start = foolbox.attacks.LinearSearchBlendedUniformNoiseAttack(steps=50, directions=50)
        points, _, found = start(wrapped, x, y, epsilons=None)
        for row in (~found).nonzero()[:, 0]:
            points[row] = x[y != y[row]][0]
        walk = foolbox.attacks.BoundaryAttack(steps=steps)
        return walk(wrapped, x, y, epsilons=None, starting_points=points)[1]

    return {"Foolbox": attack}


def fgsm_sweep(model, images, labels, batch_size, wanted):
    """The images at whichever of twelve epsilons comes nearest the wanted success rate."""
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
    epsilons = torch.logspace(-3.6, -1.5, 12).tolist()
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    runs = [foolbox.attacks.FGSM()(wrapped, x, y, epsilons=epsilons) for x, y in batches]
    rates = torch.cat([run[2] for run in runs], dim=1).float().mean(dim=1)
    nearest = int((rates - wanted).abs().argmin())
    return torch.cat([run[1][nearest] for run in runs])
