"""What a monitor adds to a check: python benchmarks/monitor_speed.py [MODEL ...]"""

import itertools
import sys
import time

import material
import numpy as np
import psutil

import scoreguard
from scoreguard.monitor.entries import ENTRY

ROUNDS, COUNTS = 9, (100_000, 1_000_000)


def fill(monitor, count, rng):
    """With random keys, which are the hardest for a graph, from 10,000 callers."""
    for size in np.diff([*range(0, count, 50_000), count]):
        entries = np.frombuffer(bytearray(rng.bytes(size * ENTRY.itemsize)), ENTRY)
        entries["time"], entries["is_suspicious"] = time.time(), False
        entries["caller"] %= 10_000
        monitor._history.extend(entries, time.time())


def added(guard, monitor, images, size, calls):
    """The median over rounds in which the two take turns on fresh images."""
    batches, ratios = itertools.cycle(images.split(size)), []
    for _ in range(ROUNDS):
        seconds = np.zeros(2)
        for batch in itertools.islice(batches, calls):
            checks = guard.check, lambda images: monitor.check(images, "caller")
            seconds += [material.timed(lambda c=check, b=batch: c(b))[1] for check in checks]
        ratios.append([1000 * seconds[0] / size / calls, seconds[1] / seconds[0] - 1])
    return dict(
        zip(("check ms", "added"), np.median(ratios, axis=0).round(3).tolist(), strict=True)
    )


def megabytes():
    return psutil.Process().memory_info().rss // 2**20


if __name__ == "__main__":
    names, rows, rng = sys.argv[1:] or ("resnet20", "imagenet"), {}, np.random.default_rng(0)
    files = {name: material.default_fit(name) / "detector.safetensors" for name in names}
    guards = {name: scoreguard.load(files[name], material.model_name(name)) for name in names}
    images = {name: material.held_out(name)[0] for name in names}
    for count in COUNTS:
        monitor = scoreguard.Monitor(guards[names[0]], max_entries=count)
        _, seconds = material.timed(lambda m=monitor, c=count: fill(m, c, rng))
        rows[f"{count} entries"] = {"seconds to fill": round(seconds, 1)}
        for name, guard in guards.items():
            monitor.guard, size = guard, 16 if name in material.PHOTO_MODELS else 128
            rows[f"{count}, {name}, batches"] = added(guard, monitor, images[name], size, 1)
            rows[f"{count}, {name}, one image"] = added(guard, monitor, images[name], 1, 15)
        if count == 100_000:
            sizes = [fill(monitor, count, rng) or megabytes() for _ in range(4)]
            rows["MB after each further 100,000"] = sizes
    print(*(f"{title}: {row}" for title, row in rows.items()), sep="\n")
    material.record("monitor-speed", rows)
