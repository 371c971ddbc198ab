"""What is measured, as records. docs/formats.md describes metrics.json and audit.json."""

from dataclasses import dataclass

from msgspec import Struct, field

from scoreguard.evaluation.rates import Rate
from scoreguard.images.decode import Pixels
from scoreguard.records import Scalars

FORMAT_VERSION = 1


class ClassRate(Rate, frozen=True, kw_only=True):
    name: str = field(name="class")


class StrengthRate(Rate, frozen=True, kw_only=True):
    l2: float


class AttackFacts(Struct, frozen=True):
    settings: Scalars | None
    success: Rate = field(name="yield")
    median_l2: float | None
    median_linf: float | None
    rare_settings: Scalars | None = None
    is_fixed: bool = False
    """Whether its settings were given, and not tuned to the model."""


class Caught(Struct, frozen=True):
    detection_rate: Rate
    at_1_percent: Rate | None
    auroc: float | None
    roc: list[float]


class Attacker(Struct, frozen=True):
    detection_rate: Rate
    at_1_percent: Rate | None
    at_1_permille: Rate | None
    gets_through: Rate
    """The share of all attempts that both fool the model and pass."""
    attacks: list[str]
    gates: dict[str, Rate] = {}
    """Where there are several, what each would catch alone, with all of the false alarms."""
    recovered: Rate = Rate()
    """The share of successful attacks whose `recovered_label` is the true class."""


class Side(Struct, frozen=True):
    detection_rate: Rate
    false_alarm_rate: Rate
    attacks: dict[str, Rate]


class Histogram(Struct, frozen=True):
    edges: list[float]
    clean: list[int]
    attacked: list[int]


class MethodMetrics(Struct, frozen=True):
    detection_rate: Rate
    false_alarm_rate: Rate
    false_alarms_after: dict[str, Rate]
    false_alarms_by_class: list[ClassRate]
    attacks: dict[str, Caught]
    roc_false_alarms: list[float]
    threshold: float
    histogram: Histogram
    by_strength: list[StrengthRate]
    sides: dict[str, Side] = {}
    attackers: dict[str, Attacker] = {}
    recovered_false_alarms: Rate = Rate()
    """The share of flagged clean images whose `recovered_label` is the true class."""
    mistaken_false_alarms: Rate = Rate()
    """The share of flagged clean images that the model gets wrong by itself."""
    false_alarms_on_mistakes: Rate = Rate()


class Outlook(Struct, frozen=True):
    """What one threshold catches. Both lists begin with what is caught least often."""

    fpr: float
    more_images: int
    """How many more clean images calibration would need for this rate. If any, nothing is known."""
    attackers: dict[str, Rate] = {}
    attacks: dict[str, Rate] = {}
    false_alarm_rate: Rate = Rate()


class Floor(Struct, frozen=True):
    name: str
    limit: float
    subject: str
    measured: Rate
    is_met: bool


class ModelFacts(Struct, frozen=True):
    name: str
    accuracy: float | None
    output: str
    has_gradients: bool
    device: str
    model_milliseconds: float
    check_milliseconds: float


class Budget(Struct, frozen=True):
    epsilon: float
    evasion_rate: float
    attackers: dict[str, Rate]


class Audit(Struct, frozen=True, omit_defaults=True):
    format_version: int
    method: str
    fpr: float
    images: int
    steps: int
    budgets: list[Budget]
    median_l2: float | None
    first_evaded_by: dict[str, int]
    rare_images: int = 0


class Metrics(Struct, frozen=True, omit_defaults=True):
    format_version: int
    method: str
    """The method that the user keeps. The others in `methods` stand beside it."""
    fpr: float
    views: list[str]
    passes_per_image: int
    images: dict[str, int]
    attacks: dict[str, AttackFacts]
    methods: dict[str, MethodMetrics]
    notices: list[str]
    gates: list[str] = []
    early_exits: Rate | None = None
    """The clean images that take two passes and no more."""
    classes: int | None = None
    rare_classes: list[str] = []
    protected: list[str] = []
    operating_points: list[Outlook] = []
    floors: list[Floor] = []
    without_harmless: MethodMetrics | None = None
    """Of the same fit, had it not been given the user's harmless images."""
    model: ModelFacts | None = None
    audit: Audit | None = None

    @property
    def own(self) -> MethodMetrics:
        return self.methods[self.method]


@dataclass(frozen=True)
class Example:
    """One attacked image, for the report's gallery."""

    attack: str
    original: Pixels
    attacked: Pixels
    before: str
    after: str
    flagged: bool
