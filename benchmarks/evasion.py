"""The full audit of each method: python benchmarks/evasion.py [MODEL ...]"""

import sys
from dataclasses import replace

import material

import scoreguard
from scoreguard.evaluation.metrics import Audit
from scoreguard.records import from_json
from scoreguard.report.wording import audit_summary
from scoreguard.scores.table import ScoreTable
from scoreguard.views import Observer

IMAGES = 40


def guards(run, model):
    """A guard for each method, from one run's score table."""
    guard = scoreguard.load(run / "detector.safetensors", model)
    table = ScoreTable.read(run / "scores.parquet")
    plain = replace(guard, observer=Observer())
    return {
        **{m: replace(plain, detector=material.detector(table, m)) for m in ("margin", "paper")},
        "views": guard,
    }


for name in sys.argv[1:] or ("resnet20", "resnet18"):
    model, own = (
        scoreguard.Classifier(material.model_name(name)),
        material.WORK / f"attacker-{name}",
    )
    defenders = guards(material.default_fit(name), model)
    if not (own / "detector.safetensors").exists():
        images, views = material.archive(range(4000, 4500)), defenders["views"].views
        scoreguard.fit(model, images, seed=1, views=views, audit=False, out=own)
    copies = guards(own, model)
    for method, guard in defenders.items():
        images = material.archive(material.HELD_OUT)
        result = scoreguard.audit(
            guard, images, limit=IMAGES, attacker_guard=copies[method], progress=False
        )
        print(name, method, "median L2", result["median_l2"], result["first_evaded_by"])
        print(*audit_summary(from_json(result, Audit)), sep="\n", flush=True)
        material.record(f"evasion-{name}-{method}", result)
