import sys

import foolbox
import pytest
import torch
from material import SHARED, needs_shared

from scoreguard import attacks
from scoreguard.images.decode import Frame
from scoreguard.images.sources import open_images

pytestmark = needs_shared
theirs = foolbox.attacks


@pytest.fixture(scope="module")
def problem():
    sys.path.append(str(SHARED / "models"))
    import cifar

    model = cifar.resnet20().requires_grad_(False)
    batch = open_images(SHARED / "data/cifar10").read(range(4000, 4064), Frame(3, 32, 32))
    images, labels = torch.from_numpy(batch.pixels), torch.tensor(batch.labels)
    correct = model(images).argmax(dim=1) == labels
    return model, images[correct], labels[correct]


@pytest.mark.parametrize(
    ("ours", "peer", "count"),
    [
        (attacks.FGSM(epsilon=1 / 255, quantize=False), theirs.FGSM(), 64),
        (
            attacks.BIM(epsilon=0.25, steps=20, quantize=False),
            theirs.L2BasicIterativeAttack(steps=20, random_start=True),
            64,
        ),
        (
            attacks.PGD(epsilon=2 / 255, steps=10, quantize=False),
            theirs.LinfPGD(rel_stepsize=0.25, steps=10),
            64,
        ),
        (
            attacks.CarliniWagner(quantize=False),
            theirs.L2CarliniWagnerAttack(4, steps=50, stepsize=0.003, initial_const=0.1),
            16,
        ),
        (attacks.Boundary(steps=400, quantize=False), theirs.BoundaryAttack(steps=400), 8),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_success_and_norm_match_on_resnet20(problem, ours, peer, count):
    model, images, labels = problem[0], problem[1][:count], problem[2][:count]
    torch.manual_seed(0)
    wrapped = foolbox.PyTorchModel(model, (0, 1), "cpu")
    _, attacked, success = peer(wrapped, images, labels, epsilons=getattr(ours, "epsilon", None))
    norms = (attacked - images).flatten(1).norm(ours.order, dim=1)
    result = ours(model, images, labels)
    assert result.success.float().mean() >= success.float().mean() - 0.02
    assert result.norm.median() <= 1.05 * norms[success].median()
