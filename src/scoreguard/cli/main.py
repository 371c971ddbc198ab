"""The scoreguard command. Errors are one line on stderr, with exit status 2."""

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from scoreguard import __version__
from scoreguard.cli import checking, deploying, fitting, measuring, options
from scoreguard.errors import ScoreguardError, describe
from scoreguard.terminal import notify

app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, add_completion=False)
for command in (
    fitting.demo,
    fitting.fit,
    checking.check,
    measuring.attack,
    measuring.evaluate,
    measuring.compare,
    fitting.calibrate,
    measuring.audit,
    deploying.export,
    deploying.serve,
    measuring.reproduce,
):
    app.command()(options.spread(command))


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version")] = False
) -> None:
    """Detect adversarially perturbed images, from class scores and from their texture."""
    if version or context.invoked_subcommand is None:
        print(f"scoreguard {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return int(app(arguments, prog_name="scoreguard", standalone_mode=False) or 0)
    except SystemExit as stop:
        # Typer leaves with 1 when the reader of a pipe has gone, and 1 would mean "flagged".
        return 2 if stop.code else 0
    except Exception as error:  # Python's own status for a crash is 1 too.
        if os.environ.get("SCOREGUARD_DEBUG"):
            raise
        notify(f"error: {_one_line(error)}")
        return 2


def _one_line(error: Exception) -> str:
    if hasattr(error, "format_message"):
        return " ".join(error.format_message().split())
    if isinstance(error, ScoreguardError | OSError):
        return str(error)
    return f"{describe(error)} (set SCOREGUARD_DEBUG=1 for the traceback)"
