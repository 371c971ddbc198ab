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
def server(detector, model, *options, env=None):
    words = [sys.executable, "-m", "scoreguard", "serve", detector, "--model", model, "--port", "0"]
    with subprocess.Popen(
        [*words, *options], stderr=subprocess.PIPE, text=True, env=env
    ) as process:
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
        headers = {"X-Caller": f"client {row}"}
        while (began := time.perf_counter()) < start + seconds:
            row = (row + CLIENTS + 1) % len(files)
            async with session.post(
                f"{address}/check", data=files[row], headers=headers
            ) as response:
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


def main(name="resnet20", seconds=30):
    """Version 0.2.0 has its own default fit. Each runs twice, since a machine's speed drifts."""
    model, ours = material.model_name(name), material.default_fit(name)
    images, _ = material.tensors(name, range(100) if name == "imagenet" else material.HELD_OUT)
    files = [encode(image) for image in images.numpy()]
    servers = {
        "0.2.0": (material.released_fit(name), [], material.released()),
        "with the monitor": (ours, ["--monitor"], None),
        "without": (ours, [], None),
    }
    detectors = {run: run / "detector.safetensors" for run, _, _ in servers.values()}
    scores = {run: scoreguard.load(d, model).check(images).score for run, d in detectors.items()}
    for title, (run, options, env) in [*servers.items()] * 2:
        with server(detectors[run], model, *options, env=env) as running:
            print(title, end=": ")
            asyncio.run(load(*running, files, scores[run], float(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
