"""What a monitored check returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from scoreguard.detection.verdicts import Verdict, Verdicts


@dataclass(frozen=True)
class MonitoredVerdict(Verdict):
    repeat: bool
    caller_alarm: bool
    monitor_out: bool


@dataclass(frozen=True)
class MonitoredVerdicts(Verdicts):
    repeat: NDArray[np.bool_]
    """A near-copy of an earlier query from any caller."""
    caller_alarm: NDArray[np.bool_]
    """The caller's queries up to this one are not an honest caller's."""
    monitor_out: NDArray[np.bool_]
    """The store could not be reached, so the two fields above rest on this replica alone."""

    fields = (*Verdicts.fields, "repeat", "caller_alarm", "monitor_out")
    single = MonitoredVerdict
