"""The server's routes. They only translate."""

import asyncio
import json
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from scoreguard import __version__
from scoreguard.data.arrays import from_array, from_sequence
from scoreguard.data.image_set import ImageSet
from scoreguard.deploy import open_inference
from scoreguard.deploy.batching import Batcher
from scoreguard.deploy.gate import Gate, error_response
from scoreguard.deploy.monitoring import Monitor
from scoreguard.deploy.open_inference import HEADER_LENGTH, MODEL, VERSION
from scoreguard.detection.verdicts import Verdicts
from scoreguard.errors import InputError, ScoreguardError
from scoreguard.pipeline.guard import Guard

MAX_FILES = 1000
_QUICKLY_PARSED_BYTES = 2**18


def application(
    guard: Guard, token: str | None, max_queue: int, max_body_bytes: int, max_batch: int | None
) -> FastAPI:
    batcher = Batcher(guard, max_batch or max(guard.runner.batch_size // 2, 1))
    monitor = Monitor(guard.detector.fpr, lambda: batcher.batches)
    app = FastAPI(
        openapi_url=None, exception_handlers={HTTPException: _refuse, ScoreguardError: _refuse}
    )
    app.add_middleware(Gate, monitor, token, max_queue, max_body_bytes)

    async def judge(images: ImageSet) -> Verdicts:
        verdicts = await batcher.check(images)
        monitor.judged(verdicts)
        return verdicts

    @app.post("/check")
    async def check(request: Request) -> Response:
        names, contents = zip(*await _uploads(request), strict=True)
        verdicts = await judge(from_sequence(contents))
        records = [{"path": n, **r} for n, r in zip(names, verdicts.records(), strict=True)]
        answer: dict[str, Any] = {"verdicts": records}
        if all(verdicts.error):
            answer["error"] = f"no image could be judged: {verdicts.error[0]}"
        status = 400 if "error" in answer else 200
        return Response(json.dumps(answer), status, media_type="application/json")

    model = APIRouter(dependencies=[Depends(_require_model)])

    @model.post("/infer")
    async def infer(request: Request) -> Response:
        given = await request.body(), request.headers.get(HEADER_LENGTH), guard.runner.frame.shape
        if len(given[0]) <= _QUICKLY_PARSED_BYTES:
            inference = open_inference.parse(*given)
        else:
            inference = await asyncio.to_thread(open_inference.parse, *given)
        verdicts = await judge(from_array(inference.images))
        body, headers = open_inference.answer(inference, verdicts)
        return Response(body, headers=headers)

    @model.get("")
    async def model_metadata() -> dict[str, Any]:
        return open_inference.metadata(guard.runner.frame.shape, guard.runner.classes)

    @model.get("/ready")
    async def model_ready() -> dict[str, Any]:
        return {"name": MODEL, "ready": True}

    app.include_router(model, prefix="/v2/models/{name}")
    app.include_router(model, prefix="/v2/models/{name}/versions/{version}")

    @app.get("/v2")
    async def server_metadata() -> dict[str, Any]:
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


async def _uploads(request: Request) -> list[tuple[str, bytes]]:
    """The files of a form, under any field names, or else the body as one image."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [("", await request.body())]
    try:
        async with request.form(max_files=MAX_FILES) as form:
            uploads = [
                (part.filename or "", await part.read())
                for _, part in form.multi_items()
                if not isinstance(part, str)
            ]
    except ValueError as error:
        raise InputError(f"the form is malformed ({error})") from error
    if not uploads:
        raise InputError("the form holds no file; send one as in: curl -F file=@image.png")
    return uploads


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail, error.headers)
    return error_response(400 if isinstance(error, InputError) else 500, str(error))
