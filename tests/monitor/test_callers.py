"""The test of a caller, on simulated queries."""

import numpy as np
import pytest

from scoreguard.errors import InputError
from scoreguard.monitor.callers import Caller, CallerTest, Query, caller_name

TEST = CallerTest(rate=0.001, honest_share=0.2, alarm_seconds=60)
FRESH, SUSPICIOUS = (Query(each, False, 1, 1, 1) for each in (False, True))
PROBE = Query(False, False, 0, 1, 0)


def first_alarm(queries, test=TEST, caller=None, is_exempt=False):
    caller = caller or Caller()
    for number, query in enumerate(queries, 1):
        test.advance(caller, query, 0, is_exempt=is_exempt)
        if caller.alarm:
            return number
    return None


def test_honest_callers_at_the_limit_are_alarmed_no_more_often_than_stated():
    """Their chances are uniform, and alike within each burst of five."""
    rng, test = np.random.default_rng(0), CallerTest(0.05, 0.2, 60)

    def queries():
        chances = rng.random(20).repeat(5) / (10 * np.arange(1, 101))
        return (Query(rng.random() < 0.2, False, 1, 1, chance) for chance in chances)

    assert 0 < np.mean([bool(first_alarm(queries(), test)) for _ in range(1500)]) <= 0.05


def test_the_first_alarm_is_where_the_likelihood_ratio_says():
    def worth(count):
        stakes = -np.diff(1 / np.log(np.arange(count + 1) + np.e))
        runs = np.arange(count, 0, -1)
        return stakes @ (0.5 * (0.85 / 0.2) ** runs + 0.1 * 2.2**runs + 0.4)

    assert first_alarm([SUSPICIOUS] * 20) == next(n for n in range(1, 20) if worth(n) >= 1000) == 7


@pytest.mark.parametrize("attack", [SUSPICIOUS, PROBE])
def test_a_long_honest_past_buys_little_time(attack):
    caller = Caller()
    assert first_alarm([FRESH] * 30_000, caller=caller) is None
    assert first_alarm([attack] * 100, caller=caller) <= 16


def test_harmless_queries_between_the_probes_do_not_hide_them():
    assert first_alarm(([FRESH] * 30 + [PROBE]) * 10) <= 5 * 31


def test_a_clean_twin_before_each_attack_does_not_hide_it():
    assert first_alarm([FRESH, Query(True, False, 0, 1, 1)] * 100) < 100


def test_a_suspicious_scene_counts_once():
    burst = [SUSPICIOUS, *[Query(True, False, 0, 0, 1)] * 4]
    assert first_alarm(burst * 5 + [Query(True, True, 0, 0, 0)] * 100) is None


def test_an_exempt_caller_is_still_judged_by_their_flags():
    assert first_alarm([PROBE] * 100, is_exempt=True) is None
    assert first_alarm([SUSPICIOUS] * 100, is_exempt=True) == 7


@pytest.mark.parametrize("name", ["", "a\nb", "\x1b[2J", "x" * 257, "\udcff", None, ["a"], 1.5])
def test_an_id_that_is_no_short_line_of_text_is_refused(name):
    with pytest.raises(InputError, match="printable characters"):
        caller_name(name)
