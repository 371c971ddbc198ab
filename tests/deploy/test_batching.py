"""The queue and the batches, with a model that the test holds up."""

import asyncio
import threading
from unittest import mock

import httpx
import material
import pytest
import uvicorn
from PIL import Image
from starlette.responses import Response

import scoreguard
from scoreguard.deploy import connections, gate
from scoreguard.deploy.routes import application
from scoreguard.images.appearance import Appearance
from scoreguard.images.decode import encode


class Model:
    def __init__(self):
        self.network, self.open = material.network(), threading.Event()
        self.open.set()

    def __call__(self, images):
        self.open.wait(30)
        if (images.flatten(1).amin(dim=1) == 1).any():
            raise ValueError("all white")
        return self.network(images)


def served(run, scenario, max_queue=64):
    model = Model()
    guard = scoreguard.load(run / "detector.safetensors", model)
    transport = httpx.ASGITransport(application(guard, None, max_queue, 2**20, 16, 10**6, "", None))
    sizes, files = [], scoreguard.Guard.files

    def counted(self, images, *others):
        sizes.append(len(images))
        return files(self, images, *others)

    async def main():
        async with httpx.AsyncClient(transport=transport, base_url="http://server") as client:
            return await scenario(client, model)

    with mock.patch.object(scoreguard.Guard, "files", counted):
        return asyncio.run(main()), sizes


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


async def stalled(size=1):
    yield bytes(size)
    await asyncio.sleep(60)


def test_stalled_uploads_take_no_place_and_time_out(run, mixed, monkeypatch):
    async def scenario(client, _):
        slow = [asyncio.ensure_future(client.post("/check", content=stalled())) for _ in range(3)]
        await asyncio.sleep(0.05)
        return [await posts(client, mixed[:1])[0], *await asyncio.gather(*slow)]

    monkeypatch.setattr(gate, "BODY_SECONDS", 1)
    answers, _ = served(run, scenario, max_queue=1)
    assert [answer.status_code for answer in answers] == [200, 408, 408, 408]


def test_when_memory_is_short_a_stalled_upload_gives_way(run, mixed, monkeypatch):
    async def scenario(client, _):
        slow = [
            asyncio.ensure_future(client.post("/check", content=stalled(2**20))) for _ in range(4)
        ]
        await asyncio.sleep(0.05)
        return [await posts(client, mixed[:1])[0], await next(asyncio.as_completed(slow))]

    monkeypatch.setattr(gate, "_LEAST_ROOM", 0)
    answers, _ = served(run, scenario)
    assert [answer.status_code for answer in answers] == [200, 503]


def test_a_large_picture_holds_up_no_small_one(run, mixed, monkeypatch):
    decoding, rendered = threading.Event(), Appearance.rendered

    def slowly(appearance, **options):
        image = rendered(appearance, **options)
        assert image.width < 1000 or decoding.wait(30)
        return image

    async def scenario(client, _):
        content = material.saved(Image.new("L", (1000, 1000)))
        large = asyncio.ensure_future(client.post("/check", content=content))
        await asyncio.sleep(0.05)
        small, was_waiting = await posts(client, mixed[:1])[0], not large.done()
        decoding.set()
        return small.status_code, was_waiting, (await large).status_code

    monkeypatch.setattr(Appearance, "rendered", slowly)
    assert served(run, scenario)[0] == (200, True, 200)


def test_half_a_header_is_cut_off(monkeypatch):
    async def scenario():
        config = uvicorn.Config(Response(), http=connections.TimedProtocol, port=0, lifespan="off")
        server = uvicorn.Server(config)
        serving = asyncio.ensure_future(server.serve())
        while not server.started:
            await asyncio.sleep(0.01)
        answers = []
        for earlier in (b"", b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"):
            reader, writer = await asyncio.open_connection(
                *server.servers[0].sockets[0].getsockname()
            )
            writer.write(earlier)
            await asyncio.sleep(0.05)
            writer.write(b"POST /check HTT")
            answers.append((await asyncio.wait_for(reader.read(), 20))[:12])
            writer.close()
        server.should_exit = True
        await serving
        return answers

    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.5)
    assert asyncio.run(scenario()) == [b"", b"HTTP/1.1 200"]
