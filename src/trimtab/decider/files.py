"""Reads requests from JSON or JSON Lines."""

import hashlib
from collections.abc import Sequence

from pydantic import ValidationError

from trimtab.data.json_files import read_values
from trimtab.decider.schema import Request, as_text
from trimtab.errors import InputError, reason
from trimtab.paths import expanded


def read_requests(names: Sequence[str], *, labelled: bool = False) -> list[Request]:
    """One without an id gets its number, counted from 1 through all the files."""
    requests: dict[str, Request] = {}
    for origin, value in (found for name in names for found in read_values(expanded(name))):
        try:
            request = Request.model_validate(value)
        except ValidationError as error:
            raise InputError(
                f"{origin}: not a request with a state and questions ({reason(error)}); mend it."
            ) from None
        request.id = str(len(requests) + 1 if request.id is None else request.id)
        if requests.setdefault(request.id, request) is not request:
            raise InputError(
                f"{origin}: the id {request.id[:40]!r} came before, perhaps as a number; give each its own."
            )
        if labelled and (bare := [name for name, one in request.questions.items() if one.label is None]):
            raise InputError(f'{origin}: the question {bare[0][:40]!r} has no "label"; add the right answer.')
    if names and not requests:
        raise InputError(f"{', '.join(names)} holds no request; name a file that does.")
    return list(requests.values())


def state_key(request: Request) -> str:
    return hashlib.sha256(as_text(request.state).encode()).hexdigest()[:16]


def set_aside(requests: Sequence[Request], share: float) -> tuple[list[Request], list[Request]]:
    """Most of the requests, and that share of them. Those with one state stay together."""
    keys = sorted(set(map(state_key, requests)))
    if len(keys) < 2:
        raise InputError("Too few requests: some must be held out; add requests with other states to --data.")
    held = set(keys[: max(1, round(share * len(keys)))])
    return [one for one in requests if state_key(one) not in held], [one for one in requests if state_key(one) in held]
