"""The server's routes. They only translate."""

import asyncio
import copy
import json
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from scoreguard import __version__
from scoreguard.deploy import open_inference
from scoreguard.deploy.batching import Batcher, FairLock
from scoreguard.deploy.gate import Gate, error_response
from scoreguard.deploy.monitoring import Monitor
from scoreguard.deploy.open_inference import HEADER_LENGTH, MODEL, VERSION
from scoreguard.deploy.uploads import LIGHT, Lane, read_uploads, weigh
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError, ScoreguardError
from scoreguard.guard import Guard
from scoreguard.images.arrays import from_array
from scoreguard.images.image_set import ImageSet
from scoreguard.records import Json

_QUICKLY_READ_BYTES = 2**16


def application(
    guard: Guard,
    token: str | None,
    max_queue: int,
    max_body_bytes: int,
    max_batch: int | None,
    max_pixels: int,
) -> FastAPI:
    monitor = Monitor(guard.detector.fpr)
    # Large and animated pictures are decoded one at a time in lanes of their own, which take
    # turns at the model with everything else.
    guard = replace(guard, runner=copy.copy(guard.runner))
    guard.runner.turn = FairLock()
    lanes: dict[Lane, Batcher] = defaultdict(lambda: Batcher(guard, 1, monitor.batches.inc))
    size = max_batch or max(guard.runner.batch_size // 2, 1)
    lanes[LIGHT] = Batcher(guard, size, monitor.batches.inc)
    readers = ThreadPoolExecutor(2)
    app = FastAPI(
        openapi_url=None, exception_handlers={HTTPException: _refuse, ScoreguardError: _refuse}
    )
    app.add_middleware(
        partial(
            Gate, monitor=monitor, token=token, max_queue=max_queue, max_body_bytes=max_body_bytes
        )
    )

    async def judge(images: ImageSet, lane: Lane = LIGHT) -> Verdicts:
        verdicts = await lanes[lane].check(images)
        monitor.judged(verdicts)
        return verdicts

    async def read[Result](work: Callable[[], Result], is_quick: bool) -> Result:
        return work() if is_quick else await asyncio.wrap_future(readers.submit(work))

    @app.post("/check")
    async def check(request: Request) -> Response:
        parts = await read_uploads(request)
        if not (uploads := [part for part in parts if not part.is_note]):
            raise InputError("the form holds no file; send one as in: curl -F file=@image.png")
        contents = [upload.content for upload in uploads]
        is_quick = len(contents) == 1 and len(contents[0]) <= _QUICKLY_READ_BYTES
        verdicts = await judge(*await read(partial(weigh, contents, max_pixels), is_quick))
        records = [{"path": u.name, **r} for u, r in zip(uploads, verdicts.records(), strict=True)]
        answer: Json = {"verdicts": records}
        if len(uploads) < len(parts):
            answer["passed_over"] = [part.name for part in parts if part.is_note]
        if all(verdicts.error):
            answer["error"] = f"no image could be judged: {verdicts.error[0]}"
        status = 400 if "error" in answer else 200
        return Response(json.dumps(answer), status, media_type="application/json")

    model = APIRouter(dependencies=[Depends(_require_model)])

    @model.post("/infer")
    async def infer(request: Request) -> Response:
        given = await request.body(), request.headers.get(HEADER_LENGTH), guard.runner.frame.shape
        inference = await read(
            partial(open_inference.parse, *given), len(given[0]) <= _QUICKLY_READ_BYTES
        )
        verdicts = await judge(from_array(inference.images))
        body, headers = open_inference.answer(inference, verdicts)
        return Response(body, headers=headers)

    @model.get("")
    async def model_metadata() -> Json:
        return open_inference.metadata(guard.runner.frame.shape, guard.runner.outputs)

    @model.get("/ready")
    async def model_ready() -> Json:
        return {"name": MODEL, "ready": True}

    app.include_router(model, prefix="/v2/models/{name}")
    app.include_router(model, prefix="/v2/models/{name}/versions/{version}")

    @app.get("/v2")
    async def server_metadata() -> Json:
        return {"name": "scoreguard", "version": __version__, "extensions": ["binary_tensor_data"]}

    @app.get("/v2/health/live")
    @app.get("/v2/health/ready")
    async def health() -> dict[str, bool]:
        return {"live": True, "ready": True}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _require_model(request: Request) -> None:
    if (request.path_params["name"], request.path_params.get("version", VERSION)) != (
        MODEL,
        VERSION,
    ):
        raise HTTPException(404, f"the only model is {MODEL!r}, version {VERSION}")


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail, error.headers)
    return error_response(400 if isinstance(error, InputError) else 500, str(error))
