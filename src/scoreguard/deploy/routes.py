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
from scoreguard.deploy.callers import Callers, alarm_routes
from scoreguard.deploy.gate import Gate, error_response
from scoreguard.deploy.open_inference import HEADER_LENGTH, MODEL, VERSION
from scoreguard.deploy.prometheus import Meters
from scoreguard.deploy.uploads import LARGE, LIGHT, Lane, read_uploads, weigh
from scoreguard.deploy.verdict_log import VerdictLog
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError, ScoreguardError, StoreError
from scoreguard.files import PathLike
from scoreguard.guard import Guard
from scoreguard.images.ahead import THREADS
from scoreguard.images.arrays import from_array
from scoreguard.images.image_set import ImageSet
from scoreguard.monitor.monitor import Monitor
from scoreguard.records import Json, Scalars

_QUICKLY_READ_BYTES = 2**16


def application(
    guard: Guard | Monitor,
    token: str | None,
    max_queue: int,
    max_body_bytes: int,
    max_batch: int | None,
    max_pixels: int,
    caller_header: str,
    log: PathLike | None,
) -> FastAPI:
    monitor, guard = (guard, guard.guard) if isinstance(guard, Monitor) else (None, guard)
    meters = Meters(guard.detector.fpr, monitor)
    journal = None if log is None else VerdictLog(log, meters.lost_log_writes.inc)
    # Large and animated pictures are decoded a few at a time in lanes of their own, which take
    # turns at the model with everything else.
    guard = replace(guard, runner=copy.copy(guard.runner))
    guard.runner.turn = FairLock()

    def files(images: ImageSet, callers: list[str]) -> Verdicts:
        if monitor is None:
            return guard.files(images, range(len(images)))
        return monitor.files(guard, images, callers)

    lanes: dict[Lane, Batcher] = defaultdict(lambda: Batcher(files, 1, meters.batches.inc))
    size = max_batch or max(guard.runner.batch_size // 2, 1)
    lanes[LIGHT] = Batcher(files, size, meters.batches.inc)
    lanes[LARGE] = Batcher(files, min(size, THREADS), meters.batches.inc)
    readers, outputs = (
        ThreadPoolExecutor(2),
        open_inference.outputs(is_monitored=monitor is not None),
    )
    app = FastAPI(
        openapi_url=None, exception_handlers={HTTPException: _refuse, ScoreguardError: _refuse}
    )
    callers = None if monitor is None else Callers(caller_header, max_queue)
    app.add_middleware(Gate, meters, token, max_queue, max_body_bytes, callers)
    if monitor is not None:
        app.include_router(alarm_routes(monitor))

    async def judge(
        request: Request, images: ImageSet, lane: Lane, names: list[str]
    ) -> tuple[Verdicts, list[Scalars]]:
        verdicts = await lanes[lane].check(images, caller := request.scope["caller"])
        meters.judged(verdicts)
        records = [{"path": n, **each} for n, each in zip(names, verdicts.records(), strict=True)]
        if journal:
            journal.write(caller, records)
        return verdicts, records

    async def read[Result](work: Callable[[], Result], is_quick: bool) -> Result:
        return work() if is_quick else await asyncio.wrap_future(readers.submit(work))

    @app.post("/check")
    async def check(request: Request) -> Response:
        parts = await read_uploads(request)
        if not (uploads := [part for part in parts if not part.is_note]):
            raise InputError("the form holds no file; send one as in: curl -F file=@image.png")
        contents = [upload.content for upload in uploads]
        is_quick = len(contents) == 1 and len(contents[0]) <= _QUICKLY_READ_BYTES
        images, lane = await read(partial(weigh, contents, max_pixels), is_quick)
        verdicts, records = await judge(request, images, lane, [each.name for each in uploads])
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
            partial(open_inference.parse, *given, outputs), len(given[0]) <= _QUICKLY_READ_BYTES
        )
        images = from_array(inference.images)
        verdicts, _ = await judge(request, images, LIGHT, images.names())
        body, headers = open_inference.answer(inference, verdicts)
        return Response(body, headers=headers)

    @model.get("")
    async def model_metadata() -> Json:
        return open_inference.metadata(guard.runner.frame.shape, guard.runner.outputs, outputs)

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
        return Response(generate_latest(meters.registry), media_type=CONTENT_TYPE_LATEST)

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
    status = 400 if isinstance(error, InputError) else 503 if isinstance(error, StoreError) else 500
    return error_response(status, str(error))
