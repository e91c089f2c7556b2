"""The listening socket, and uvicorn on a thread of its own."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from studio.errors import StudioError

_BACKLOG = 2048
_CLOSING_SECONDS = 2  # for clients to read why their answers have ended
_IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that it never closes under a request


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            remedy = "Choose another, or stop the program that has it."
            raise StudioError(f"Port {port} is in use.", remedy, field="port") from None
        if error.errno == errno.EACCES:
            raise StudioError(
                f"Port {port} is reserved.", "Choose another, above 1023.", field="port"
            ) from None
        raise StudioError(
            f"{host} is not an address of this computer.", "Use 127.0.0.1.", field="host"
        ) from None
    # Connections inherit it. Without it, each small piece of a stream waits for the last to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """What a client takes as its base URL."""
    host, port, *_ = listener.getsockname()
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


@contextmanager
def running(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Off the main thread, uvicorn leaves the signals to the program."""
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
