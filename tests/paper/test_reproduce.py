import re
import sys

import numpy as np
import pytest
from material import ROOT, SHARED, needs_shared

from scoreguard import paper
from scoreguard.errors import InputError, OutputError
from scoreguard.images.sources import open_images
from scoreguard.paper import published, tables
from scoreguard.scores.table import ScoreTable

TINY = paper.Scale(20, 20, 2, bim_steps=1, cw_rounds=1, epochs=1, training_images=16, grow=True)


@needs_shared
@pytest.mark.parametrize("name", published.NETWORKS)
def test_a_network_would_run_the_public_checkpoint(name):
    sys.path.append(str(SHARED / "models"))
    import paper_layouts

    paper_layouts.check(name, paper.network(name))


@needs_shared
def test_the_whole_experiment_at_a_tiny_size(tmp_path):
    test = open_images(SHARED / "data/cifar10")
    pictures = [test.fetch(row) for row in range(200)]
    # Every class is in both splits, so that a barely trained network is right about something.
    for label in range(10):
        for row, content in enumerate([c for c, its in pictures if its == label][:4]):
            path = tmp_path / f"data/{'test' if row < 2 else 'train'}/{label}/{row}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    given = {"data": tmp_path / "data", "weights": SHARED / "models", "scale": TINY}
    result = paper.reproduce(tmp_path / "out", seed=3, **given)  # Every class gets to fit.
    assert sum(len(found["detection"]) for found in result["networks"].values()) == 24
    assert result["networks"]["resnet18"]["accuracy"] > 0.7
    assert sorted(p.parent.name for p in tmp_path.glob("out/*/weights-*")) == [
        "googlenet",
        "vgg19_bn",
    ]
    assert (tmp_path / "out/figure1.png").read_bytes().startswith(b"\x89PNG")
    assert paper.recompute(tmp_path / "out") == result
    (tmp_path / "again").mkdir()
    (tmp_path / "out/resnet18").rename(tmp_path / "again/resnet18")
    with pytest.raises(OutputError, match="other weights, data or settings"):
        paper.reproduce(tmp_path / "again", ["resnet18"], seed=1, **given)


def test_the_committed_scores_give_the_tables_in_the_docs(cli, tmp_path):
    def figures(text):
        rows = re.findall(r"^\| ResNet18 \|.*", text, re.M)
        return [float(rate) for row in rows for rate in re.findall(r"([\d.]+) \(", row)]

    done = cli(
        "reproduce", "--scores", ROOT / "reproduction", "--models", "resnet18", "--out", tmp_path
    )
    measured, printed = figures(done.out), figures((ROOT / "docs/paper.md").read_text())
    assert len(measured) == 4 * 2 + 8 * 6
    # Another BLAS may tip the search for C and gamma in a row or two.
    assert np.abs(np.subtract(measured, printed)).mean() < 0.2


def test_recomputing_keeps_to_the_named_networks():
    with pytest.raises(InputError, match=r"no googlenet/scores\.parquet"):
        paper.recompute(ROOT / "reproduction/8-bit", models=["googlenet"])


def test_two_attacks_are_mixed_two_to_one_to_one():
    attack = np.repeat(["clean", "BIM", "Boundary"], [100, 100, 30])
    source = np.concatenate([np.arange(100), np.arange(100), np.arange(30)])
    table = ScoreTable.of(
        np.zeros((230, 1, 2)), source, np.where(source % 5, "fit", "test"), attack, success=False
    )
    mixed = tables.balanced(table, ["Boundary", "BIM"])
    assert [int((mixed.attack == name).sum()) for name in ("clean", "Boundary", "BIM")] == [
        60,
        30,
        30,
    ]
    assert sorted(mixed.source[mixed.is_clean]) == sorted(mixed.source[mixed.is_attacked])
    assert mixed.success.all()
