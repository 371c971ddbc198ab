"""The least that a detector must do to be shipped."""

from dataclasses import dataclass

from scoreguard.errors import InputError
from scoreguard.evaluation.metrics import Floor, MethodMetrics
from scoreguard.evaluation.rates import Rate

DETECTION, FALSE_ALARMS = "min_detection", "max_false_alarms"


@dataclass(frozen=True)
class Floors:
    min_detection: float | None = None
    max_false_alarms: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not 0 <= limit <= 1:
                raise InputError(f"{name} is a share between 0 and 1, such as 0.85, not {limit}")

    def judged(self, metrics: MethodMetrics) -> list[Floor]:
        """What could not be measured has not met its floor."""
        floors, alarms = [], metrics.false_alarm_rate
        if (least := self.min_detection) is not None:
            rates = ((who, each.detection_rate) for who, each in metrics.attackers.items())
            who, worst = next(rates, ("any", Rate()))
            is_met = worst.rate is not None and worst.rate >= least
            floors.append(Floor(DETECTION, least, who, worst, is_met))
        if (most := self.max_false_alarms) is not None:
            is_met = alarms.rate is not None and alarms.rate <= most
            floors.append(Floor(FALSE_ALARMS, most, "clean", alarms, is_met))
        return floors
