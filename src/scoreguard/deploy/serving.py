"""Starting and stopping the HTTP server."""

import ipaddress
import re
import signal
import socket
import threading
from contextlib import nullcontext

from scoreguard.errors import InputError, require
from scoreguard.files import PathLike
from scoreguard.guard import Guard
from scoreguard.monitor.monitor import Monitor
from scoreguard.terminal import notify

_SHUTDOWN_SECONDS = 30


def serve(
    guard: Guard | Monitor,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    max_queue: int = 256,
    max_body_bytes: int = 64 * 2**20,
    max_batch: int | None = None,
    max_pixels: int = 26_000_000,
    caller_header: str = "X-Caller",
    log: PathLike | None = None,
) -> None:
    """Answer requests until SIGINT or SIGTERM, and then finish those in progress.

    Args:
        guard: Or a `Monitor`. One whose store is a file is saved there at the end.
        port: 0 takes any free port, which is printed on stderr.
        token: The bearer token that clients must send. Needed on any address but loopback.
        max_queue: The most requests in progress; others get 503.
        max_body_bytes: The largest request; larger ones get 413.
        max_batch: The most images that are checked together. By default what suits the device.
        max_pixels: The largest picture; a JPEG's pixels count half. A request may hold ten.
        caller_header: The header from which a monitor takes the caller.
        log: A file that gets one JSON line for each verdict.

    >>> threading.Thread(target=deploy.serve, args=[guard], kwargs={"port": 0}, daemon=True).start()
    """
    uvicorn = require("uvicorn", "serve")
    for module in ("fastapi", "prometheus_client", "python_multipart"):
        require(module, "serve")
    from scoreguard.deploy.connections import TimedProtocol
    from scoreguard.deploy.routes import application

    if not re.fullmatch(r"[\w-]+", caller_header, re.ASCII):
        raise InputError(f"{caller_header!r} is not the name of a header")
    limits = max_queue, max_body_bytes, max_batch, max_pixels
    app = application(guard, token, *limits, caller_header, log)
    saving = guard.saving() if isinstance(guard, Monitor) else nullcontext()
    with _listening(host, port, has_token=bool(token)) as listener, saving:
        address, port = listener.getsockname()[:2]
        notify(f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}")
        config = uvicorn.Config(
            app,
            http=TimedProtocol,
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has stopped, which would make the exit a failure.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        handlers = {number: signal.signal(number, server.handle_exit) for number in numbers}
        try:
            server.run([listener])
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _listening(host: str, port: int, *, has_token: bool) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"{host} can be reached from other machines, so it needs a bearer token; "
                "put one in the environment variable SCOREGUARD_TOKEN (token=)"
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port} ({error.strerror})") from error
    # Connections inherit this. Without it, every answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
