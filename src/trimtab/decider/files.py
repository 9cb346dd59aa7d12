"""Reads a decider's requests from JSON or JSON Lines."""

from collections.abc import Sequence

from pydantic import ValidationError

from trimtab.data.groups import grouped
from trimtab.data.json_files import read_values
from trimtab.data.records import Record, short_hash
from trimtab.data.splits import draw
from trimtab.decider.schema import DecisionRequest, as_text
from trimtab.errors import InputError, reason
from trimtab.system.paths import expanded


def read_requests(
    names: Sequence[str], encoding: str | None = None, *, labelled: bool = False
) -> list[DecisionRequest]:
    """Return the files' requests. One without an id gets its number, counted from 1 through all the files."""
    requests: dict[str, DecisionRequest] = {}
    for origin, value in (found for name in names for found in read_values(expanded(name), encoding)):
        try:
            request = DecisionRequest.model_validate(value)
        except ValidationError as error:
            raise InputError(
                f"{origin}: not a request with state and questions ({reason(error)}); correct it."
            ) from None
        request.id = str(len(requests) + 1 if request.id is None else request.id)
        if requests.setdefault(request.id, request) is not request:
            raise InputError(f"{origin}: the id {request.id[:40]!r} came before, perhaps as a number; change one.")
        bare = [name for name, question in request.questions.items() if question.label is None]
        if labelled and bare:
            raise InputError(f'{origin}: the question {bare[0][:40]!r} has no "label"; add the right answer.')
    if names and not requests:
        raise InputError(f"{', '.join(names)} holds no request; name a file that does.")
    return list(requests.values())


def state_key(request: DecisionRequest) -> str:
    return short_hash(as_text(request.state))


def set_aside(
    requests: Sequence[DecisionRequest], share: float, purpose: str
) -> tuple[list[DecisionRequest], list[DecisionRequest]]:
    """Return the requests that stay, and about that share of them, held out. Those with like states stay together."""
    states = [Record(as_text(request.state), "", "") for request in requests]
    records = grouped(states)
    group_of = {record.key: record.group for record in records}
    drawn = draw(records, purpose, share)
    if not drawn:
        raise InputError("Too few requests: some must be held out; add requests with other states to --data.")
    pairs = [(request, group_of[state.key] in drawn) for request, state in zip(requests, states, strict=True)]
    return [request for request, is_drawn in pairs if not is_drawn], [
        request for request, is_drawn in pairs if is_drawn
    ]
