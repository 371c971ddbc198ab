"""Commands that put a detector into service: export and serve."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from scoreguard.cli import options as o
from scoreguard.cli.output import say
from scoreguard.files import refuse_inputs


def export(
    saved: o.Saved,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    overwrite: o.Overwrite = False,
) -> None:
    """Write the model and its detector as one ONNX graph; without --model, the detector alone."""
    from scoreguard import deploy

    refuse_inputs([out], [saved.path])
    source = replace(saved, device="cpu").guard() if saved.model else saved.detector()
    deploy.export(source, out, overwrite=overwrite)
    say(f"Exported, and verified against check: {out}")


def serve(
    saved: o.Saved,
    watching: o.Watching,
    caller_header: Annotated[str, Option(help="Where the monitor finds the caller.")] = "X-Caller",
    log: Annotated[Path | None, Option(help="Append a JSON line for each verdict.")] = None,
    host: Annotated[
        str, Option(help="Any but loopback needs a token in SCOREGUARD_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    max_queue: Annotated[int, Option(min=1, help="Requests in progress; more get 503.")] = 256,
    max_body_mb: Annotated[float, Option(min=0.001, help="Larger requests get 413.")] = 64,
    max_batch: Annotated[int | None, Option(min=1, help="Images checked together.")] = None,
    max_megapixels: Annotated[
        float,
        Option(min=0.001, help="Of one picture, or twice that for JPEG; ten times that a request."),
    ] = 26,
) -> None:
    """Serve verdicts over HTTP: /check, the Open Inference Protocol and /metrics."""
    from scoreguard import deploy

    guard = saved.guard()
    refuse_inputs([log] if log else [], [saved.path, watching.store, *guard.classifier.files])
    deploy.serve(
        watching.around(guard) if watching.monitor else guard,
        caller_header=caller_header,
        log=log,
        host=host,
        port=port,
        token=os.environ.get("SCOREGUARD_TOKEN") or None,
        max_queue=max_queue,
        max_batch=max_batch,
        max_body_bytes=int(max_body_mb * 2**20),
        max_pixels=int(max_megapixels * 1e6),
    )
