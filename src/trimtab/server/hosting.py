"""Opens the socket, and runs uvicorn on a thread of its own."""

import ipaddress
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from trimtab.errors import InputError, reason
from trimtab.server.shutdown import GracefulShutdown
from trimtab.text.sandbox import SANDBOX

GRACE_SECONDS = 5  # for answers under way, once the server is told to stop


def listen(host: str, port: int, may_be_reached: bool) -> socket.socket:
    """`may_be_reached` says whether other machines may connect."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not may_be_reached and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"Anyone who can reach {host} could use the model; give --api-key, or --no-api-key for an open server."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot listen on {host}:{port} ({reason(error)}); name another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token is a small write
    return listener


@contextmanager
def hosting(app: FastAPI, listener: socket.socket, origins: Sequence[str] = ()) -> Iterator[str]:
    """Serve the app while the block runs, and yield its URL. The socket already takes connections."""
    shutdown = GracefulShutdown(app)
    outer: ASGIApp = shutdown
    if origins:  # Outermost, so that a page can read every error, and its preflight needs no key.
        outer = CORSMiddleware(shutdown, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"])
    config = uvicorn.Config(outer, log_level="critical", lifespan="off", ws="none", timeout_graceful_shutdown=0)
    server = uvicorn.Server(config)
    host, port, *_ = listener.getsockname()
    thread = threading.Thread(target=server.run, args=[[listener]], name="uvicorn", daemon=True)
    thread.start()
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        shutdown.drain(GRACE_SECONDS)
        server.should_exit = True
        with SANDBOX.refusing():  # uvicorn waits for the threads that render chats
            thread.join()


def wait_for_ctrl_c(url: str) -> None:
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
