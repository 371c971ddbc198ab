"""How long an honest caller waits, and how much the server grows, under each bad request.

Everything goes to one server that this script starts on loopback, with a cap on its memory.
"""

import asyncio
import io
import json
import struct
import time
from urllib.parse import urlsplit

import aiohttp
import material
import numpy as np
import psutil
from PIL import Image
from serving import server

from scoreguard.images.decode import encode

INFER = "/v2/models/scoreguard/infer"
MOST_SECONDS, MOST_EXTRA_BYTES = 45, 4 * 2**30


def saved(picture, format="PNG", **options):
    picture.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def post(path, body, kind="application/octet-stream", length=None):
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {kind}\r\n"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def form(*contents):
    head = b'--x\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\n'
    body = b"".join(head + content + b"\r\n" for content in contents) + b"--x--\r\n"
    return post("/check", body, "multipart/form-data; boundary=x")


def tensor(data, count=1):
    start = {"inputs": [{"name": "images", "datatype": "FP32", "shape": [count, 3, 32, 32]}]}
    return post(INFER, json.dumps(start)[:-3].encode() + b',"data":[' + data + b"]}]}")


def webp_canvas(side):
    content = bytearray(saved(Image.new("RGB", (1, 1)), "WEBP", lossless=True))
    content[21:25] = struct.pack("<I", (side - 1) | (side - 1) << 14)
    return bytes(content)


def cases():
    """Each case's name, and what each of its connections sends."""
    exif, rng = Image.Exif(), np.random.default_rng(0)
    exif[0x0112] = 6
    yield "100 PNG files of 10,900 x 10,900", [form(*[saved(Image.new("1", (10_900,) * 2))] * 100)]
    yield "A WebP that declares 16,383 x 16,383", [post("/check", webp_canvas(16_383))] * 8
    yield "A WebP that declares 10,000 x 10,000", [post("/check", webp_canvas(10_000))] * 8
    yield (
        "100 KB of JSON with one long string",
        [tensor(b'"' + b"x" * 50_000 + b'"' + b",0" * 25_000)],
    )
    yield "63 MB of JSON", [tensor(b"0," * 33_000_000 + b"0")]
    yield "31 MB of JSON in empty lists", [tensor(b"[]," * 11_000_000 + b"0")]
    yield "31 MB of JSON in too many numbers", [tensor(b"0," * 16_000_000 + b"0")]
    yield "A form of 60 MB that nearly ends again and again", [form(b"\r\n--xy" * 10_000_000)]
    yield "256 slow bodies", [post("/check", b"x", length=1000)] * 256
    yield "32 slow bodies of 60 MB", [post("/check", bytes(60 * 2**20), length=2**26)] * 32
    yield "256 halves of a header", [b"POST /check HTTP/1.1\r\nHo"] * 256
    veiled = Image.new("RGBA", (5000, 5000), (9, 99, 9, 99))
    yield (
        "Ten sideways, transparent PNG files at the limit",
        [form(*[saved(veiled, exif=exif)] * 10)],
    )
    yield "A transparent WebP at the limit", [post("/check", saved(veiled, "WEBP", lossless=True))]
    photograph = saved(Image.new("RGB", (8160, 6120), "teal"), "JPEG", exif=exif)
    yield "Ten sideways JPEG files of 50 megapixels", [form(*[photograph] * 10)]
    first, *rest = map(Image.fromarray, rng.integers(0, 256, (500, 40, 40), "uint8"))
    yield (
        "Three GIF files of 500 frames",
        [form(*[saved(first, "GIF", save_all=True, append_images=rest)] * 3)],
    )


async def under(address, process, requests, honest):
    place, before = urlsplit(address), process.memory_info().rss
    waits, sizes = [], []

    async def send(request):
        reader, writer = await asyncio.open_connection(place.hostname, place.port)
        try:
            for start in range(0, len(request), 2**20):
                writer.write(request[start : start + 2**20])
                await writer.drain()
            return (await reader.read(12))[9:].decode() or "closed"
        except ConnectionError:
            return "closed"
        finally:
            writer.close()

    async def watch():
        while not bad.done():
            sizes.append(process.memory_info().rss)
            await asyncio.sleep(0.01)

    async def call():
        async with aiohttp.ClientSession() as session:
            while not (waits and bad.done()):
                began = time.perf_counter()
                async with session.post(f"{address}/check", data=honest) as response:
                    response.raise_for_status()
                waits.append(time.perf_counter() - began)
                await asyncio.sleep(0.05)

    start = time.perf_counter()
    bad = asyncio.gather(*map(send, requests))
    answers, *_ = await asyncio.wait_for(asyncio.gather(bad, watch(), call()), MOST_SECONDS)
    return {
        "answers": sorted(set(answers)),
        "seconds": round(time.perf_counter() - start, 1),
        "longest wait": round(max(waits), 2),
        "growth in MB": round((max(sizes, default=before) - before) / 2**20),
    }


def main():
    detector = material.default_fit("resnet20") / "detector.safetensors"
    honest, results = encode(material.tensors("resnet20", [2000])[0][0].numpy()), {}
    for name, requests in cases():
        with server(detector, material.model_name("resnet20")) as (address, process):
            asyncio.run(under(address, process, [], honest))
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + MOST_EXTRA_BYTES,) * 2)
            results[name] = asyncio.run(under(address, process, requests, honest))
            print(name, results[name], flush=True)
    material.record("bad-requests", results)


if __name__ == "__main__":
    main()
