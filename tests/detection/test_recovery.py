import numpy as np
import pytest

from scoreguard.detection.recovery import fit_recovery

COUNT, CLASSES = 600, np.eye(10)


def simulated(seed):
    """Clean logits of the model and of a copy, their classes, and a wrong class for each."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(10, size=COUNT)
    logits = rng.normal(0, 1, (COUNT, 2, 10)) + 6 * CLASSES[truth][:, None]
    return logits, truth, (truth + rng.integers(1, 10, COUNT)) % 10


def attacked(seed, model, copy):
    """The true class is pushed down and a wrong one up, by so much for each voter."""
    logits, truth, wrong = simulated(seed)
    push = (CLASSES[wrong] - CLASSES[truth])[:, None] * np.array([[model], [copy]])
    return logits + push, truth


@pytest.mark.parametrize(("model", "copy"), [(12, 0.5), (4, 2.5)])
def test_strong_attacks_teach_the_vote_about_weak_transferred_ones_too(model, copy):
    recovery = fit_recovery(*attacked(0, 12, 0.5), simulated(1)[0], 1, 0)
    logits, truth = attacked(2, model, copy)
    fooled = logits[:, 0].argmax(axis=1) != truth
    assert (recovery(logits) == truth)[fooled].mean() > 0.85


def test_it_needs_no_clean_rows():
    logits, truth = attacked(0, 12, 0.5)
    assert (fit_recovery(logits, truth, logits[:0], 1, 0)(logits) == truth).mean() > 0.95
