"""The socket, and uvicorn on a thread of its own."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from trimtab.errors import InputError, reason

GRACE_SECONDS = 5  # for answers under way, once the server is told to stop


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}:{port} ({reason(error)}); name another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token is a small write
    return listener


@contextmanager
def hosting(app: FastAPI, listener: socket.socket) -> Iterator[str]:
    """It yields the URL. The socket already takes connections."""
    config = uvicorn.Config(
        app, log_level="critical", lifespan="off", ws="none", timeout_graceful_shutdown=GRACE_SECONDS
    )
    server, (host, port, *_) = uvicorn.Server(config), listener.getsockname()
    thread = threading.Thread(target=server.run, args=[[listener]], name="uvicorn", daemon=True)
    thread.start()
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join()
