"""A default fit against each kind of attacker: python benchmarks/attackers.py [MODEL ...]"""

import sys

import material

import scoreguard
from scoreguard.evaluation.metrics import Metrics
from scoreguard.records import from_json
from scoreguard.report.wording import summary

MODELS = ("resnet20", "resnet56", "resnet18")

for name in sys.argv[1:] or MODELS[:1]:
    detector = material.default_fit(name) / "detector.safetensors"
    result = scoreguard.evaluate(
        scoreguard.load(detector, material.model_name(name)),
        material.archive(material.HELD_OUT[:500]),
        attacks="apgd,momentum:mirror=true,square:steps=500,patch",
        surrogates=[material.model_name(other) for other in MODELS if other != name],
        progress=False,
    )
    print(name, *summary(from_json(result, Metrics)), sep="\n", flush=True)
    material.record(f"attackers-{name}", result)
