"""The report's charts, each as an embedded SVG picture."""

import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from scoreguard.evaluation.metrics import Audit, MethodMetrics, Metrics
from scoreguard.evaluation.rates import Rate
from scoreguard.report.gallery import data_uri

_COLOURS = defaultdict(lambda: "#6f42c1", views="#0b6e99", paper="#d98600", margin="#8a8f98")
ATTACKERS = {
    "undefended": ("No detector", "#8a8f98"),
    "full_knowledge": ("Holds the detector file", "#b3261e"),
    "own_detector": ("Fits their own detector", "#d98600"),
    "transfer": ("Has a similar model, and hides its texture", "#6f42c1"),
    "unaware": ("Does not know of the detector", "#0b6e99"),
}


def roc(metrics: Metrics) -> str | None:
    axes = _axes("False alarms", "Attacks caught (mean over attacks)")
    for name, method in metrics.methods.items():
        if curves := [attack.roc for attack in method.attacks.values() if attack.roc]:
            axes.plot(
                method.roc_false_alarms, np.mean(curves, axis=0), label=name, color=_COLOURS[name]
            )
    axes.set_xscale("log")
    axes.axvline(metrics.fpr, color="black", linestyle=":", linewidth=1)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
    return _picture(axes)


def histogram(method: MethodMetrics) -> str | None:
    axes = _axes("Suspicion score", "Share of images")
    for name, colour in (("clean", "#0b6e99"), ("attacked", "#b3261e")):
        counts = np.array(getattr(method.histogram, name))
        shares = counts / max(counts.sum(), 1)
        axes.stairs(shares, method.histogram.edges, fill=True, alpha=0.55, label=name, color=colour)
    axes.axvline(method.threshold, color="black", linestyle=":", linewidth=1, label="threshold")
    return _picture(axes, whole_range=False)


def strength(metrics: Metrics) -> str | None:
    axes = _axes("Size of the perturbation (L2)", "Attacks caught")
    for name, method in metrics.methods.items():
        if bins := method.by_strength:
            _band(axes, [b.l2 for b in bins], bins, name, _COLOURS[name])
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(
        FuncFormatter(lambda v, _: f"{v:g}" if f"{v:e}"[0] in "25" else "")
    )
    return _picture(axes)


def evasion(audit: Audit) -> str | None:
    axes = _axes(
        "Attacker's budget (largest change of a pixel, of 255)", "Misclassified and unflagged"
    )
    levels = [255 * budget.epsilon for budget in audit.budgets]
    for name, (title, colour) in ATTACKERS.items():
        if name in audit.budgets[0].attackers:
            _band(axes, levels, [budget.attackers[name] for budget in audit.budgets], title, colour)
    axes.set_xscale("log")
    axes.set_xticks(levels, [f"{level:.3g}" for level in levels])
    axes.xaxis.set_minor_formatter(NullFormatter())
    return _picture(axes)


def _band(axes: Axes, places: list[float], rates: Sequence[Rate], label: str, colour: str) -> None:
    low, middle, high = np.array([(rate.low, rate.rate, rate.high) for rate in rates], float).T
    axes.plot(places, middle, marker="o", markersize=4, label=label, color=colour)
    axes.fill_between(places, low, high, color=colour, alpha=0.12, linewidth=0)


def _axes(across: str, up: str) -> Axes:
    axes = Figure(figsize=(4.4, 3.2), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return axes


def _picture(axes: Axes, *, whole_range: bool = True) -> str | None:
    if not axes.get_legend_handles_labels()[0]:
        return None
    if whole_range:
        axes.set_ylim(0, 1.03)
    axes.legend(frameon=False, fontsize=9)
    buffer = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return data_uri(buffer.getvalue(), "image/svg+xml")
