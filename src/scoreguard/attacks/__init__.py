"""Adversarial attacks, each written from its paper, over one shared driver."""

from scoreguard.attacks.apgd import APGD
from scoreguard.attacks.base import Attack, FixedBudgetAttack
from scoreguard.attacks.boundary import Boundary
from scoreguard.attacks.carlini_wagner import CarliniWagner
from scoreguard.attacks.ddn import DDN
from scoreguard.attacks.driver import AttackResult
from scoreguard.attacks.fgsm import FGSM
from scoreguard.attacks.foreign import Foreign
from scoreguard.attacks.hop_skip_jump import HopSkipJump
from scoreguard.attacks.momentum import Momentum
from scoreguard.attacks.patch import Patch
from scoreguard.attacks.projected import BIM, PGD
from scoreguard.attacks.square import Square
from scoreguard.attacks.transfer import Transfer
from scoreguard.attacks.tuning import tune_carlini_wagner, tune_epsilon

__all__ = [
    "APGD",
    "BIM",
    "DDN",
    "FGSM",
    "PGD",
    "Attack",
    "AttackResult",
    "Boundary",
    "CarliniWagner",
    "FixedBudgetAttack",
    "Foreign",
    "HopSkipJump",
    "Momentum",
    "Patch",
    "Square",
    "Transfer",
    "tune_carlini_wagner",
    "tune_epsilon",
]
