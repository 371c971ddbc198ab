"""Every public name has an example that runs, and the reference shows today's docstrings."""

import dataclasses
import doctest
import runpy
import threading

import array_api_compat
import material
import numpy as np
import pytest
import torch

import scoreguard
from scoreguard import attacks, deploy, paper
from scoreguard.pipeline import demo

reference = runpy.run_path(str(material.ROOT / "docs/reference.py"))
PUBLIC = dict(reference["public"]())


@pytest.fixture(scope="module")
def names(detector, tmp_path_factory):
    model, (images, labels) = material.network(), material.digits()
    colour = images[:80].repeat(3, axis=1).repeat(2, axis=2).repeat(2, axis=3)
    files = [
        f"{'test' if i % 2 else 'train'}/{label}/{i}.png" for i, label in enumerate(labels[:80])
    ]
    modules = scoreguard, attacks, deploy, paper, demo, np, torch, threading
    return {
        **{module.__name__.split(".")[-1]: module for module in modules},
        **dict(zip(("clean_scores", "attacked_scores"), material.scores(400), strict=True)),
        "dataclass": dataclasses.dataclass,
        "array_namespace": array_api_compat.array_namespace,
        "model": model,
        "images": images,
        "guard": scoreguard.fit(model, images[:100], views=["median"], attacks="ddn:steps=8"),
        "detector": detector,
        "tiny_cifar": material.write_pngs(tmp_path_factory.mktemp("cifar"), colour, files),
        "paper_run": material.ROOT / "reproduction/8-bit",
    }


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": __name__, **names}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test)
    assert (failed, attempted > 0) == (0, True)


def test_the_reference_is_up_to_date():
    assert (material.ROOT / "docs/api.md").read_text() == reference["page"]()
