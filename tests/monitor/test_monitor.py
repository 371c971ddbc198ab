"""A monitor around a real guard, with its state in memory, in a file and in Valkey."""

import csv
import io
import signal
import time
from dataclasses import replace

import material
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import scoreguard
from scoreguard import Monitor, attacks
from scoreguard.errors import InputError, OutputError, StoreError
from scoreguard.images.decode import encode, to_pillow
from scoreguard.monitor import valkey_store

IMAGES = material.digits()[0][600:]
PROBES = material.probes(IMAGES[0], 30)


@pytest.fixture(params=["memory", "valkey"])
def store(request):
    return request.getfixturevalue("valkey").url if request.param == "valkey" else None


def test_probing_raises_an_alarm_that_lasts_until_it_is_cleared(guard, store):
    monitor = Monitor(guard, store)
    verdicts = monitor.check(PROBES[:15], caller="prober")
    assert verdicts.repeat.tolist() == [False] + [True] * 14
    assert 5 < verdicts.caller_alarm.argmax() < 12  # Digits are far more alike than photographs.
    assert verdicts.records()[-1] == guard.check(PROBES[:15]).records()[-1] | {
        "repeat": True, "caller_alarm": True, "monitor_out": False
    }  # fmt: skip
    assert monitor.check([IMAGES[1], b"no image"], "prober").caller_alarm.all()
    assert {name: alarm.cause for name, alarm in monitor.alarms().items()} == {"prober": "repeats"}
    assert (monitor.clear("prober"), monitor.clear("prober"), monitor.alarms()) == (True, False, {})
    assert not monitor.check(IMAGES[2:9], "prober").caller_alarm.any()


def test_an_alarm_expires(guard, monkeypatch):
    monitor, now = Monitor(guard, alarm_seconds=60), time.time()
    monitor.check(PROBES, "prober")
    for later, is_alarmed in [(50, True), (90, False)]:
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        assert monitor.check(IMAGES[later], "prober")[0].caller_alarm is is_alarmed


def test_nobody_can_get_another_caller_alarmed(guard, store):
    monitor = Monitor(guard, store)
    monitor.check(PROBES[5:], "framer")
    verdicts = monitor.check(PROBES[:5], "victim")
    assert verdicts.repeat.all()
    assert not verdicts.caller_alarm.any()


def test_many_ids_neither_hide_a_repeat_nor_push_out_an_alarm(guard, store):
    monitor = Monitor(guard, store, max_entries=12)
    monitor.check(PROBES, "prober")
    assert all(monitor.check(image, number).repeat for number, image in enumerate(PROBES))
    assert list(monitor.alarms()) == ["prober"]
    assert monitor.remembered == len(monitor._store.everyone(time.time())) - 1 == 12


def test_retries_bursts_and_exempt_video_are_honest(guard):
    monitor = Monitor(guard, exempt=["camera"])
    bursts = np.concatenate([material.probes(image, 5) for image in IMAGES[:40]])
    retries = [encode(IMAGES[50])] * 200
    for caller, images in {"burst": bursts, "retry": retries, "camera": PROBES}.items():
        verdicts = monitor.check(images, caller)
        assert verdicts.repeat.mean() >= 0.79
        assert not verdicts.caller_alarm.any()
    assert monitor.check(IMAGES[100:], "stranger").repeat.sum() <= 1
    assert not monitor.alarms()


def test_attacks_on_different_images_raise_an_alarm(guard):
    attacked = attacks.Transfer(material.network(1), epsilon=0.2)(material.network(), IMAGES[:20])
    monitor = Monitor(guard)
    assert 0 < monitor.check(attacked.images, "sender").caller_alarm.argmax() < 10
    assert monitor.alarms()["sender"].cause == "flags"


def test_batches_change_no_verdict(guard):
    images = np.concatenate([IMAGES[1:5], PROBES[:6], IMAGES[1:3], PROBES[6:12]])
    one, whole = Monitor(guard), Monitor(guard).check(images, "a")
    parts = [one.check(image, "a")[0] for image in images]
    assert [(v.repeat, v.caller_alarm) for v in parts] == [
        (v.repeat, v.caller_alarm) for v in whole
    ]


def test_the_state_is_saved_and_restored(guard, tmp_path):
    monitor, path = Monitor(guard), tmp_path / "state"
    monitor.check(PROBES, "prober")
    before = monitor.check(material.probes(IMAGES[1], 6), "halfway")
    monitor.save(path)
    restored, rest = Monitor(guard, path), material.probes(IMAGES[1], 6, seed=1)
    assert restored.alarms() == monitor.alarms()
    after = restored.check(rest, "halfway")
    assert after.records() == monitor.check(rest, "halfway").records()
    assert (before.caller_alarm[-1], after.caller_alarm[-1]) == (False, True)
    assert path.stat().st_mode & 0o077 == 0
    with pytest.raises(OutputError):
        monitor.save(path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_damaged_state_is_refused(guard, tmp_path, share, is_cut):
    monitor, path = Monitor(guard), tmp_path / "state"
    monitor.check(IMAGES[:2], "a")
    monitor.save(path, overwrite=True)
    content = bytearray(path.read_bytes())
    content[place := int(share * len(content))] ^= 0xFF
    path.write_bytes(content[:place] if is_cut else content)
    with pytest.raises(InputError, match="no usable state"):
        Monitor(guard, path)


def test_a_detector_without_a_likeness_gets_one_from_calibrate(guard):
    old = replace(guard, detector=replace(guard.detector, likeness=None))
    with pytest.raises(InputError, match="scoreguard calibrate"):
        Monitor(old)
    assert Monitor(old.calibrate(IMAGES[1:200])).check(PROBES, "a").caller_alarm[-1]


def test_check_reads_a_folder_as_one_caller(cli, run, files, tmp_path):
    folder = material.write_pngs(tmp_path / "probes", PROBES[:12])
    words = ["check", run / "detector.safetensors", folder, "--model", files.model, "--fpr", 0.01]
    done = cli(*words, "--monitor", "--store", tmp_path / "state", "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert [rows[0]["repeat"], rows[1]["repeat"], rows[-1]["caller_alarm"]] == [
        "false",
        "true",
        "true",
    ]
    assert done.status == 1
    again = cli(*words, "--monitor", "--store", tmp_path / "state")
    assert again.out.splitlines()[1].split()[1] == "ALARM"
    assert "only with --monitor" in cli(*words, "--exempt", "a").err
    done = cli(*words, "--monitor", "--store", run / "detector.safetensors")
    assert "another kind of safetensors" in done.err
    assert scoreguard.load(run / "detector.safetensors").method == "views"


def test_replicas_share_one_state_and_survive_a_restart(guard, valkey, monkeypatch):
    monkeypatch.setattr(valkey_store, "RETRY_SECONDS", 0)
    monkeypatch.setattr(valkey_store, "_PAGE", 4)
    replicas = first, second = [Monitor(guard, valkey.url) for _ in range(2)]
    shared = [replicas[turn % 2].check(image, "a")[0] for turn, image in enumerate(PROBES[:12])]
    alone = Monitor(guard).check(PROBES[:12], "a")
    assert [(v.repeat, v.caller_alarm) for v in shared] == [
        (v.repeat, v.caller_alarm) for v in alone
    ]
    first.check(IMAGES[1:20], "b")
    assert second.check(IMAGES[1:20], "c").repeat.all()
    assert Monitor(guard, valkey.url).remembered == second.remembered == 50
    valkey.stop()
    during = first.check(material.probes(IMAGES[30], 12), "d")
    assert during.monitor_out.all()
    assert during.caller_alarm[-1]
    with pytest.raises(StoreError):
        first.clear("a")
    valkey.start()
    assert not first.check(IMAGES[40], "e")[0].monitor_out
    assert sorted(Monitor(guard, valkey.url).alarms()) == ["a", "d"]
    assert second.check(IMAGES[40], "f")[0].repeat
    assert second.clear("d")
    assert not first.check(IMAGES[41], "d")[0].caller_alarm


def test_the_store_is_bounded_too(guard, valkey):
    monitor = Monitor(guard, valkey.url, max_entries=5, max_age=60)
    for number, image in enumerate(IMAGES[:20]):
        monitor.check(image, number)
    assert valkey.client.xlen("scoreguard:1:entries") == 5
    assert len(keys := valkey.client.keys("*:caller:*")) == 5
    assert all(0 < valkey.client.ttl(key) <= 60 for key in keys)


def test_a_store_that_hangs_is_left_alone(guard, valkey, capsys):
    valkey.client.config_set("requirepass", "sesame")
    monitor = Monitor(guard, valkey.url.replace("//", "//:sesame@"))
    valkey.process.send_signal(signal.SIGSTOP)
    assert monitor.check(IMAGES[:1], "a")[0].monitor_out
    monitor._store._client = None  # Any use of it would raise.
    assert monitor.check(IMAGES[:1], "a")[0].repeat
    assert "sesame" not in (notices := capsys.readouterr().err)
    assert notices.count("store is out") == 1


def test_probes_are_matched_in_any_reading_of_their_files(guard):
    def animation(*frames):
        first, *others = map(to_pillow, frames)
        first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=others)
        return file.getvalue()

    monitor = Monitor(guard)
    hidden = [animation(*pair) for pair in zip(IMAGES[1:], PROBES, strict=False)]
    verdicts = monitor.check(hidden, "prober")
    assert verdicts.repeat.tolist() == [False] + [True] * 29
    assert monitor.alarms()["prober"].cause == "repeats"
    shots = [animation(shot, shot[:, :, ::-1], shot[:, :, ::-1] * 0.9) for shot in PROBES[:5]]
    assert not monitor.check(shots, "honest").caller_alarm.any()
