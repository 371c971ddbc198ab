"""The server with a monitor and a log."""

import asyncio
import json
import threading
from urllib.parse import quote

import httpx
import material
import pytest

import scoreguard
from scoreguard.deploy.routes import application
from scoreguard.images.decode import encode

IMAGES = material.digits()[0][600:]
PROBES = material.probes(IMAGES[0], 12)
MARKUP = '<b>"é"</b>/=1'


def served(scenario, *monitors, log=None, max_queue=64):
    async def main():
        apps = (
            application(m, "sesame", max_queue, 2**20, 16, 10**6, "X-User", log) for m in monitors
        )
        options = {"base_url": "http://server", "headers": {"Authorization": "Bearer sesame"}}
        return await scenario(
            *(httpx.AsyncClient(transport=httpx.ASGITransport(a), **options) for a in apps)
        )

    return asyncio.run(main())


async def check(client, image, caller):
    answer = await client.post("/check", content=encode(image), headers={"X-User": caller.encode()})
    return answer.json()["verdicts"][0]


async def infer(client, image, caller):
    tensor = {
        "name": "images",
        "datatype": "FP32",
        "shape": [1, *image.shape],
        "data": image.tolist(),
    }
    path, headers = "/v2/models/scoreguard/infer", {"X-User": caller.encode()}
    answer = await client.post(path, json={"inputs": [tensor]}, headers=headers)
    return {each["name"]: each["data"][0] for each in answer.json()["outputs"]}


def test_two_servers_alarm_a_caller_who_alternates_between_them_and_their_routes(
    guard, valkey, tmp_path
):
    async def scenario(first, second):
        turns = [(check, first), (infer, second)] * 6
        found = [await ask(to, x, MARKUP) for (ask, to), x in zip(turns, PROBES, strict=True)]
        assert [each["repeat"] for each in found] == [False] + [True] * 11
        assert [each["caller_alarm"] for each in found[4::5]] == [False, True]
        (alarm,) = (await first.get("/alarms")).json()["alarms"]
        assert (alarm["caller"], alarm["cause"]) == (MARKUP, "repeats")
        metrics = (await second.get("/metrics")).text
        assert "scoreguard_repeats_total 6.0" in metrics
        assert "scoreguard_monitor_alarms 1.0" in metrics
        path = f"/alarms/{quote(MARKUP, safe='')}"
        assert (await second.delete(path, headers={"Authorization": ""})).status_code == 401
        assert [(await to.delete(path)).status_code for to in (second, first)] == [204, 404]
        valkey.stop()
        verdict = await check(first, IMAGES[1], "other")
        assert (verdict["monitor_out"], verdict["label"]) == (True, guard.check(IMAGES[1])[0].label)
        assert "scoreguard_monitor_up 0.0" in (await first.get("/metrics")).text
        assert (await first.get("/alarms")).status_code == 503

    log = tmp_path / "verdicts.jsonl"
    served(scenario, *(scoreguard.Monitor(guard, valkey.url) for _ in range(2)), log=log)
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert [line["caller"] for line in lines] == [MARKUP] * 12 + ["other"]
    assert lines[11]["caller_alarm"]
    assert log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("values", [[], [b"a", b"b"], [b"x" * 300], [b"a\tb"], [b"\xff"], [b""]])
def test_a_request_without_one_plain_caller_is_refused(guard, values):
    async def scenario(client):
        headers = [(b"X-User", value) for value in values]
        return await client.post("/check", content=encode(IMAGES[0]), headers=headers)

    answer = served(scenario, scoreguard.Monitor(guard))
    assert answer.status_code == 400
    assert "X-User" in answer.json()["error"]


def test_one_caller_cannot_fill_the_queue(guard):
    monitor, is_open = scoreguard.Monitor(guard), threading.Event()
    files = monitor.files
    monitor.files = lambda *given: is_open.wait(30) and files(*given)

    async def scenario(client):
        def post(caller):
            sent = client.post("/check", content=encode(IMAGES[0]), headers={"X-User": caller})
            return asyncio.create_task(sent)

        greedy = [post("greedy") for _ in range(10)]
        while sum(task.done() for task in greedy) < 8:
            await asyncio.sleep(0.01)
        other = post("other")
        await asyncio.sleep(0.05)
        is_open.set()
        return [answer.status_code for answer in await asyncio.gather(*greedy, other)]

    *greedy, other = served(scenario, monitor, max_queue=8)
    assert (sorted(greedy), other) == ([200] * 2 + [429] * 8, 200)


def test_a_log_that_cannot_be_written_fails_no_request(guard, tmp_path):
    async def scenario(client):
        log.unlink()
        log.mkdir()
        assert (await check(client, IMAGES[0], "a"))["error"] is None
        return (await client.get("/metrics")).text

    log = tmp_path / "log"
    assert "scoreguard_lost_log_writes_total 1.0" in served(scenario, guard, log=log)
