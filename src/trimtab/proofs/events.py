"""Reads the events of a stream of the Responses API.

The last holds the whole response, with its receipt, and that is what is verified. But a client shows what the others
say, so they must say the same.
"""

from collections import defaultdict
from typing import Any, Literal

from pydantic import AliasPath, BaseModel, Field

from trimtab.data.json_files import Values

ENDINGS = ("response.completed", "response.incomplete", "response.failed")
OPENINGS = ("response.created", "response.in_progress")
BOUNDS = ("response.output_item.added", "response.output_item.done")
TEXTS = {"output_text": "message", "reasoning_text": "reasoning", "function_call_arguments": "function_call"}
PARTS = {"message": "output_text", "reasoning": "reasoning_text"}  # the one kind of part that each item may have


class Part(BaseModel):
    type: str
    text: str = ""
    refusal: Any = None
    annotations: Any = None

    def is_plain_text_of(self, item: "Item") -> bool:
        """A client hides a part of another type, and shows a refusal or a citation, which no receipt covers."""
        return self.type == PARTS.get(item.type) and not self.refusal and not self.annotations


class Item(BaseModel):
    type: Literal["message", "reasoning", "function_call"]
    role: str | None = None
    content: list[Part] = []
    summary: list[Part] = Field(default=[], max_length=0)
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None

    @property
    def text(self) -> str:
        return self.arguments or "" if self.type == "function_call" else "".join(part.text for part in self.content)

    @property
    def heading(self) -> tuple[str | None, ...]:
        return self.type, self.role, self.namespace, self.name

    @property
    def is_plain(self) -> bool:
        return all(part.is_plain_text_of(self) for part in self.content)


class Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cache_write_tokens: int = Field(default=0, validation_alias=AliasPath("input_tokens_details", "cache_write_tokens"))
    reasoning_tokens: int = Field(default=0, validation_alias=AliasPath("output_tokens_details", "reasoning_tokens"))


class WholeResponse(BaseModel):
    id: str | None = None
    status: str
    output: list[Item]
    usage: Usage | None = None
    receipt: Any = None


class Event(BaseModel):
    type: str
    response: WholeResponse | None = None
    output_index: int = Field(default=0, ge=0)
    item: Item | None = None
    part: Part | None = None
    name: str | None = None
    delta: str = ""
    text: str = ""
    arguments: str = ""


def is_event(value: object) -> bool:
    return isinstance(value, dict) and str(value.get("type")).startswith("response.")


def grouped_by_stream(values: Values) -> list[tuple[str, list[Any]]]:
    """Return each stream's events together, after the origin of its first. Any other value stands alone."""
    groups: list[tuple[str, list[Any]]] = []
    is_open = False
    for origin, value in values:
        if not (is_open and is_event(value) and value["type"] != "response.created"):
            groups.append((origin, []))
        groups[-1][1].append(value)
        is_open = is_event(value) and value["type"] not in ENDINGS
    return groups


def tell_the_same(events: list[Event], output: list[Item]) -> bool:
    """Say whether the events before the last spell these items, and nothing else."""
    by_item = defaultdict[int, list[Event]](list)
    for event in events:
        if event.type not in OPENINGS:
            by_item[event.output_index].append(event)
        elif event.response and event.response.output:
            return False
    return by_item.keys() == set(range(len(output))) and all(_spell(own, output[at]) for at, own in by_item.items())


def _spell(events: list[Event], item: Item) -> bool:
    """An item is added and is done once, since a client may run a call at either."""
    bounds = [event.type for event in events if event.type in BOUNDS]
    is_whole = bounds == list(BOUNDS) and "".join(event.delta for event in events) == item.text
    return is_whole and all(_agrees(event, item) for event in events)


def _agrees(event: Event, item: Item) -> bool:
    subject, _, stage = event.type.removeprefix("response.").rpartition(".")
    so_far = item.text if stage == "done" else ""
    if event.delta and stage != "delta":
        return False
    if subject == "output_item" and event.item:
        return event.item.is_plain and (event.item.heading, event.item.text) == (item.heading, so_far)
    if subject == "content_part" and event.part:
        return event.part.is_plain_text_of(item) and event.part.text == so_far
    return (
        TEXTS.get(subject) == item.type and event.text + event.arguments == so_far and event.name in (None, item.name)
    )
