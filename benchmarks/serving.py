"""The server under 32 clients on loopback: python benchmarks/serving.py [MODEL [SECONDS]]"""

import asyncio
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

import aiohttp
import material
import numpy as np
import psutil

import scoreguard
from scoreguard.images.decode import encode

CLIENTS = 32


@contextmanager
def server(detector, model, *options):
    words = [sys.executable, "-m", "scoreguard", "serve", detector, "--model", model, "--port", "0"]
    with subprocess.Popen([*words, *options], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield (
                re.search(r"http://\S+", process.stderr.readline())[0],
                psutil.Process(process.pid),
            )
        finally:
            process.terminate()


async def load(address, process, files, expected, seconds):
    latencies, outcomes, memory = [], Counter(), []
    start = time.perf_counter()

    async def client(session, row):
        while (began := time.perf_counter()) < start + seconds:
            row = (row + CLIENTS + 1) % len(files)
            async with session.post(f"{address}/check", data=files[row]) as response:
                answer = await response.json()
            latencies.append(time.perf_counter() - began)
            is_own = response.ok and abs(answer["verdicts"][0]["score"] - expected[row]) < 1e-2
            outcomes["right" if is_own else f"wrong ({response.status})"] += 1

    async def watch():
        for _ in range(6):
            await asyncio.sleep(seconds / 6.1)
            memory.append(round(process.memory_info().rss / 2**20))

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(watch(), *(client(session, row) for row in range(CLIENTS)))
    rate = len(latencies) / (time.perf_counter() - start)
    middle, tail = 1000 * np.quantile(latencies, [0.5, 0.99])
    print(
        f"{rate:.0f} a second, p50 {middle:.0f} ms, p99 {tail:.0f} ms, "
        f"{dict(outcomes)}, MB {memory}"
    )
    return rate


def main(name="resnet20", seconds=60):
    detector, model = material.default_fit(name) / "detector.safetensors", material.model_name(name)
    images, _ = material.tensors(name, range(100) if name == "imagenet" else material.HELD_OUT)
    files, guard = [encode(image) for image in images.numpy()], scoreguard.load(detector, model)
    verdicts, before = material.timed(lambda: guard.check(images))
    rates = []
    for options, length in (((), float(seconds)), (("--max-batch", "1"), float(seconds) / 4)):
        with server(detector, model, *options) as running:
            rates.append(asyncio.run(load(*running, files, verdicts.score, length)))
    # Before and after, since a machine's speed drifts.
    _, after = material.timed(lambda: guard.check(images))
    print(f"In process: {(inside := 2 * len(images) / (before + after)):.0f} a second")
    print(f"{rates[0] / inside:.0%} of in process, and {rates[0] / rates[1]:.1f}x unbatched")


if __name__ == "__main__":
    main(*sys.argv[1:])
