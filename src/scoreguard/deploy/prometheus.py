"""The server's Prometheus metrics."""

import math
from collections import deque
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from scoreguard.detection.verdicts import Verdicts
from scoreguard.monitor.monitor import Monitor

_RECENT_IMAGES = 1000
_WATCHED = {
    "repeat": ("repeats", "Images that were near-copies of earlier ones"),
    "caller_alarm": ("alarmed_images", "Images from alarmed callers"),
    "monitor_out": ("monitor_out_images", "Images judged while the store was out"),
}


class Meters:
    def __init__(self, fpr: float, monitor: Monitor | None = None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._recent: deque[bool] = deque(maxlen=_RECENT_IMAGES)
        images = Counter("scoreguard_images", "Images checked", ["verdict"], registry=registry)
        self._images = {name: images.labels(name) for name in ("clean", "flagged", "error")}
        self._reasons = Counter(
            "scoreguard_flags", "Flagged images, by reason", ["reason"], registry=registry
        )
        self._requests = Counter(
            "scoreguard_requests", "POST requests answered", ["status"], registry=registry
        )
        self._seconds = Histogram("scoreguard_request_seconds", "Time to answer", registry=registry)
        self.batches = Counter("scoreguard_batches", "Batches run", registry=registry)
        gauges: dict[tuple[str, str], Callable[[], float]] = {
            ("flagged_share", f"Flagged, of the last {_RECENT_IMAGES} images judged"): self._share,
            ("calibrated_rate", "The share of clean images that is flagged by design"): lambda: fpr,
        }
        self.lost_log_writes = Counter(
            "scoreguard_lost_log_writes", "Requests missing from the verdict log", registry=registry
        )
        self._watched: dict[str, Counter] = {}
        if monitor is not None:
            gauges["monitor_up", "Whether its store was last in reach"] = lambda: not monitor.is_out
            gauges["monitor_entries", "Queries in its history"] = lambda: monitor.remembered
            gauges["monitor_alarms", "Alarmed callers that this replica knows of"] = (
                monitor.known_alarms
            )
            self._watched = {
                field: Counter(f"scoreguard_{name}", meaning, registry=registry)
                for field, (name, meaning) in _WATCHED.items()
            }
        for (name, meaning), value in gauges.items():
            Gauge(f"scoreguard_{name}", meaning, registry=registry).set_function(value)

    def judged(self, verdicts: Verdicts) -> None:
        for field, counter in self._watched.items():
            counter.inc(int(getattr(verdicts, field).sum()))
        for reason in verdicts.reason[verdicts.flagged]:
            self._reasons.labels(reason).inc()
        for flagged, error in zip(verdicts.flagged.tolist(), verdicts.error, strict=True):
            self._images["error" if error else "flagged" if flagged else "clean"].inc()
            if not error:
                self._recent.append(flagged)

    def answered(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def _share(self) -> float:
        return sum(self._recent) / len(self._recent) if self._recent else math.nan
