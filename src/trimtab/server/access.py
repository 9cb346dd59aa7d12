"""Who may call the server: clients with a key or, where there is none, programs but no strange web page.

A page can POST to any address without asking first, and its `Origin` gives it away. It can also point its own name at
this address (DNS rebinding), and then its `Host` does. A page cannot know a key, so with one neither needs a check.
"""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request
from starlette.exceptions import HTTPException


@dataclass(frozen=True)
class Access:
    keys: list[str]
    hosts: list[str]  # names, besides localhost and addresses
    origins: list[str]
    bound_name: str  # or address, that the server listens on

    async def check_caller(self, request: Request) -> None:
        host = request.headers.get("host", "").lower()
        origin = request.headers.get("origin", "").lower()
        if (self.hosts or not self.keys) and not self._is_our_host(host):
            raise HTTPException(403, f"This server does not answer to {host[:80]!r}; --allowed-host admits a name.")
        if origin and not self.keys and not self._is_allowed_page(origin, host):
            raise HTTPException(403, f"Pages from {origin[:80]!r} may not call this server; --cors-origin admits one.")

    async def check_key(self, request: Request) -> None:
        sent = bearer_token(request).encode("latin-1")
        if self.keys and not any(hmac.compare_digest(sent, key.encode()) for key in self.keys):
            raise HTTPException(401, "The API key is missing or wrong; send it as `Authorization: Bearer KEY`.")

    def _is_our_host(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        except ValueError:
            return False
        own = ("", "localhost", self.bound_name.lower())  # no browser leaves Host out
        return "*" in self.hosts or name in (*own, *self.hosts) or _is_address(name)

    def _is_allowed_page(self, origin: str, host: str) -> bool:
        """A proxy may serve a page and this server under one name."""
        return "*" in self.origins or origin in (*self.origins, f"http://{host}", f"https://{host}")


def bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
