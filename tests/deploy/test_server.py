"""The real server in a process of its own, with real clients."""

import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import material
import numpy as np
import pytest
import tritonclient.http as triton
from PIL import Image

from scoreguard import deploy
from scoreguard.errors import InputError
from scoreguard.images.decode import encode, to_pillow

INFER = "/v2/models/scoreguard/infer"
AUTHORISED = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def client(run, files):
    words = ["serve", run / "detector.safetensors", "--model", files.model, "--port", 0]
    with subprocess.Popen(
        material.command(*words, "--max-body-mb", 1),
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "SCOREGUARD_TOKEN": "sesame"},
    ) as process:
        try:
            address = re.search(r"http://\S+", process.stderr.readline())[0]
            with httpx.Client(
                base_url=address, headers=AUTHORISED, trust_env=False, timeout=60
            ) as client:
                yield client
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 0


def tensor(images, **changes):
    return {
        "inputs": [
            {
                "name": "images",
                "datatype": "FP32",
                "shape": images.shape,
                "data": images.tolist(),
                **changes,
            }
        ]
    }


def test_curl_gets_the_verdicts_of_check(client, guard, mixed, tmp_path):
    paths = sorted(material.write_pngs(tmp_path, mixed).iterdir())
    words = [
        "curl",
        "-sf",
        "--noproxy",
        "*",
        "--oauth2-bearer",
        "sesame",
        f"{client.base_url}/check",
    ]
    answer = subprocess.check_output([*words, *(f"-Ffile=@{path}" for path in paths)])
    verdicts, expected = json.loads(answer)["verdicts"], guard.check(mixed)
    assert [verdict["path"] for verdict in verdicts] == [path.name for path in paths]
    assert [verdict["flagged"] for verdict in verdicts] == expected.flagged.tolist()
    (raw,) = json.loads(subprocess.check_output([*words, "--data-binary", f"@{paths[0]}"]))[
        "verdicts"
    ]
    assert raw["score"] == pytest.approx(expected.score[0], abs=1e-3)


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_the_verdicts_of_check(client, guard, mixed, binary):
    server = triton.InferenceServerClient(client.base_url.netloc.decode())
    assert server.is_server_live()
    assert server.is_model_ready("scoreguard", "1", AUTHORISED)
    assert server.get_model_metadata("scoreguard", headers=AUTHORISED)["inputs"][0]["shape"] == [
        -1,
        1,
        16,
        16,
    ]
    images = triton.InferInput("images", mixed.shape, "FP32").set_data_from_numpy(mixed, binary)
    names = ("flagged", "logits", "score", "p_value")
    wanted = None if binary else [triton.InferRequestedOutput(n, False) for n in (*names, "reason")]
    result = server.infer(
        "scoreguard", [images], outputs=wanted, request_id="7", headers={**AUTHORISED}
    )
    assert result.get_response()["id"] == "7"
    reasons = [word or None for word in result.as_numpy("reason").astype(str)]
    assert reasons == guard.check(mixed).reason.tolist()
    for name in names:
        np.testing.assert_allclose(
            result.as_numpy(name), getattr(guard.check(mixed), name), atol=1e-3
        )


def test_bad_requests_get_their_cause(client, mixed):
    one = mixed[:1]
    for request, status, cause in [
        ({"json": tensor(one), "headers": {"Authorization": "Bearer wrong"}}, 401, "token"),
        ({"content": b"{"}, 400, "not a valid"),
        ({"content": b"[" * 100_000}, 400, "not a valid"),
        ({"json": tensor(one, name="pixels")}, 400, "named 'images'"),
        ({"json": tensor(one[..., :8])}, 400, "[N, 1, 16, 16]"),
        ({"json": tensor(one, shape=[10**12, 1, 16, 16])}, 400, "do not fill"),
        ({"json": tensor(one, data=["x"])}, 400, "numbers"),
        ({"json": tensor(one, data=["x" * 50_000] + [0] * 15_000)}, 400, "numbers"),
        ({"json": tensor(one, datatype="UINT8", data=[256] * 256)}, 400, "numbers"),
        ({"json": tensor(one, shape=[1] * 5000)}, 400, "over 4096 bytes"),
        ({"json": tensor(255 * one)}, 400, "divide them by 255"),
        ({"json": {**tensor(one), "outputs": [{"name": "error"}]}}, 400, "unknown output"),
        ({"content": bytes(2**20 + 1)}, 413, "limit"),
        ({"content": iter([bytes(2**19)] * 3)}, 413, "limit"),
    ]:
        answer = client.post(INFER, **request)
        assert (answer.status_code, cause in answer.json()["error"]) == (status, True), answer.text
    assert client.post("/v2/models/other/infer", json=tensor(one)).status_code == 404
    broken_form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert client.post("/check", content=b"junk", headers=broken_form).status_code == 400


def test_concurrent_clients_get_their_own_verdicts_among_bad_and_abandoned_requests(
    client, guard, mixed
):
    def ask(row):
        content = encode(mixed[row])
        head = "POST /check HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer sesame\r\n"
        head += f"Content-Length: {len(content)}\r\n\r\n"
        with socket.create_connection((client.base_url.host, client.base_url.port)) as abandoned:
            abandoned.sendall(head.encode() + content[: 20 if row % 2 else None])
        assert client.post("/check", content=content[:60]).status_code == 400
        good, bad = client.post("/check", files=[("a", ("a", content)), ("b", ("b", b"x"))]).json()[
            "verdicts"
        ]
        assert (bad["flagged"], bad["score"]) == (True, None)
        return good["score"]

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(80))) == pytest.approx(guard.check(mixed).score, abs=1e-3)


def test_metrics_show_an_attack(client, guard, mixed):
    client.post(INFER, json=tensor(mixed[40:])).raise_for_status()
    for _ in range(25):
        client.post("/check", files=[("file", ("x", encode(image))) for image in mixed[40:]])
    values = dict(
        re.findall(r"^scoreguard_(\S+) (\S+)$", client.get("/metrics").text, re.MULTILINE)
    )
    assert float(values["batches_total"]) > 25
    assert float(values["calibrated_rate"]) == 0.05
    assert float(values["flagged_share"]) == pytest.approx(guard.check(mixed[40:]).flagged.mean())
    assert float(values['images_total{verdict="flagged"}']) > 900


def test_an_open_address_needs_a_token(guard, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(InputError, match="SCOREGUARD_TOKEN"):
        deploy.serve(guard, host="0.0.0.0")


def test_every_part_of_a_form_is_judged_or_listed(client, guard, mixed):
    parts = [
        ("nameless", (None, encode(mixed[50]))),
        ("note", (None, b"from Tuesday")),
        ("junk", (None, b"\xff" * 9)),
        ("a", ("a.png", encode(mixed[0]))),
    ]
    answer = client.post("/check", files=parts).json()
    assert [(v["path"], bool(v["error"])) for v in answer["verdicts"]] == [
        ("nameless", False),
        ("junk", True),
        ("a.png", False),
    ]
    assert answer["verdicts"][0]["score"] == pytest.approx(
        guard.check(mixed[50]).score[0], abs=1e-3
    )
    assert answer["passed_over"] == ["note"]
    request = client.build_request("POST", "/check", files=parts)
    cut = client.post(
        "/check",
        content=request.read()[:-50],
        headers={"Content-Type": request.headers["Content-Type"]},
    )
    assert (cut.status_code, "last boundary" in cut.text) == (400, True)


def test_a_later_frame_and_a_large_picture_get_the_verdicts_of_check(client, guard, mixed):
    frames = [to_pillow(image) for image in mixed[[0, 50]]]
    for content in (
        material.saved(frames[0], save_all=True, append_images=frames[1:]),
        material.saved(frames[0].resize((900, 900))),
    ):
        (verdict,) = client.post("/check", content=content).json()["verdicts"]
        assert verdict["score"] == pytest.approx(guard.check(content).score[0], abs=1e-3)


def test_pixels_past_the_budget_are_refused_from_their_headers(client):
    header_alone = material.saved(Image.new("1", (10_900, 10_900)))[:100]
    answer = client.post("/check", files=[("file", ("x.png", header_alone))] * 100)
    assert (answer.status_code, "limit of 260,000,000 pixels" in answer.text) == (413, True)
    assert "--max-megapixels" in client.post("/check", content=header_alone).text


def test_a_raw_request_gets_binary_outputs_and_no_id(client, guard, mixed):
    length = "Inference-Header-Content-Length"
    answer = client.post(INFER, content=mixed[50].tobytes(), headers={length: "0"})
    result = triton.InferenceServerClient.parse_response_body(
        answer.content, header_length=int(answer.headers[length])
    )
    np.testing.assert_allclose(result.as_numpy("logits"), guard.check(mixed[50]).logits, atol=1e-3)
    assert "id" not in result.get_response()
    assert "id" not in client.post(INFER, json={**tensor(mixed[:1]), "id": None}).json()
    assert client.post(INFER, content=bytes(10), headers={length: "0"}).status_code == 400
