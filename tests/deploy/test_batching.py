"""The queue and the batches, with a model that the test holds up."""

import asyncio
import threading

import httpx
import material
import pytest

import scoreguard
from scoreguard.data.decode import encode
from scoreguard.deploy import gate
from scoreguard.deploy.routes import application


class Model:
    def __init__(self):
        self.network, self.sizes, self.open = material.network(), [], threading.Event()
        self.open.set()

    def __call__(self, images):
        self.open.wait(30)
        self.sizes.append(len(images))
        if (images.flatten(1).amin(dim=1) == 1).any():
            raise ValueError("all white")
        return self.network(images)


def served(run, scenario, max_queue=64):
    model = Model()
    guard = scoreguard.load(run / "detector.safetensors", model)
    transport = httpx.ASGITransport(application(guard, None, max_queue, 2**20, 16, 10**6))
    model.sizes.clear()

    async def main():
        async with httpx.AsyncClient(transport=transport, base_url="http://server") as client:
            return await scenario(client, model)

    return asyncio.run(main()), [size // guard.detector.passes for size in model.sizes]


def posts(client, images):
    return [asyncio.ensure_future(client.post("/check", content=encode(image))) for image in images]


def test_requests_share_batches_and_a_failure_stays_with_its_request(run, guard, mixed):
    images = mixed[:32].copy()
    images[5] = 1
    answers, sizes = served(run, lambda client, _: asyncio.gather(*posts(client, images)))
    assert max(sizes) == 16
    assert answers.pop(5).status_code == 500
    scores = [answer.json()["verdicts"][0]["score"] for answer in answers]
    assert scores == pytest.approx(guard.check([*mixed[:5], *mixed[6:32]]).score, abs=1e-3)


def test_a_full_queue_answers_503_and_recovers(run, mixed):
    async def scenario(client, model):
        model.open.clear()
        requests = posts(client, mixed[:4])
        await asyncio.wait(requests, return_when=asyncio.FIRST_COMPLETED)
        health = await client.get("/v2/health/ready")
        model.open.set()
        return [
            health,
            *await asyncio.gather(*requests),
            *await asyncio.gather(*posts(client, mixed[:3])),
        ]

    answers, _ = served(run, scenario, max_queue=3)
    assert [answer.status_code for answer in answers] == [200, 200, 200, 200, 503, 200, 200, 200]


def test_a_stalled_upload_gives_up_its_place(run, mixed, monkeypatch):
    async def stalled():
        yield b"x"
        await asyncio.sleep(60)

    async def scenario(client, _):
        return [await client.post("/check", content=stalled()), await posts(client, mixed[:1])[0]]

    monkeypatch.setattr(gate, "BODY_SECONDS", 0.2)
    answers, _ = served(run, scenario, max_queue=1)
    assert [answer.status_code for answer in answers] == [408, 200]
