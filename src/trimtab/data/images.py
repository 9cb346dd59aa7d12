"""Takes the images out of a record's value, and leaves their marks in its text. None is ever downloaded."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.data.chats import structured
from trimtab.errors import InputError, reason
from trimtab.text.images import mark
from trimtab.text.template import Message

PART_TYPES = ("image", "image_url", "input_image")
CALL_TYPES = ("function", "function_call", "tool_use")  # whose arguments can look like anything
CONTENTS = {"content", "value", "output"}  # the fields of a turn that can list parts
COLUMNS = ("image", "images")
PLACES = ("bytes", "data", "image_url", "source", "image", "url", "path")  # under which an object has its image
PLACEHOLDER = "<image>"  # LLaVA's, in a turn's text
DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
WEB_URL = re.compile(r"https?://", re.IGNORECASE)
MOST_BYTES = 50_000_000
MOST_NAME_CHARACTERS = 1024


@dataclass(frozen=True)
class Image:
    key: str  # the hash of its file's bytes
    source: Path | bytes = field(repr=False, compare=False)

    def file(self) -> Path | io.BytesIO:
        return self.source if isinstance(self.source, Path) else io.BytesIO(self.source)


class ImageReader:
    """Reads one record's images. A path starts from the data's `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listed: list[Any] = []  # of the record's column, that no turn has shown yet
        self.images: dict[str, Image] = {}

    def without_parts(self, value: Any) -> Any:
        """Return a value with a mark in place of each part that is an image."""
        if isinstance(value, dict):
            columns = [structured(cell) for name, cell in value.items() if str(name).strip().lower() in COLUMNS]
            self._listed = [each for cell in columns for each in (cell if isinstance(cell, list) else [cell]) if each]
            value = {name: _parsed_if_it_has_images(cell) for name, cell in value.items()}
        return self._marked(value)

    def with_listed(self, turns: list[Message]) -> list[Message]:
        """Put the rest of the column's images at the placeholders, or else before the first question.

        With no placeholder, a column that names no files here may be only a note of where the record came from.
        """
        questions = [turn for turn in turns if turn["role"] == "user"]
        if not (self._listed and questions):
            return turns
        if not any(PLACEHOLDER in turn["content"] for turn in questions):
            if not all(map(self._is_here, self._listed)):
                return turns
            first = questions[0]
            content = PLACEHOLDER * len(self._listed) + first["content"]
            turns = [turn | {"content": content} if turn is first else turn for turn in turns]
        return [self._filled(turn) if turn["role"] == "user" else turn for turn in turns]

    def _filled(self, turn: Message) -> Message:
        return turn | {"content": re.sub(PLACEHOLDER, lambda _: self._next_listed(), turn["content"])}

    def _marked(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._marked, value))
        if not isinstance(value, dict) or value.get("type") in CALL_TYPES:
            return value
        marked = {name: self._marked(inner) for name, inner in value.items()}
        if not value.keys() & {"role", "from", "type"}:
            return marked
        for name in value.keys() & CONTENTS:
            if isinstance(value[name], list):
                marked[name] = list(map(self._marked_part, marked[name]))
        if isinstance(value.get("images"), list) and isinstance(value.get("content"), str):  # Ollama's
            marked["content"] = "".join(self._mark({"data": each}) for each in value["images"]) + value["content"]
        return marked

    def _marked_part(self, part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") not in PART_TYPES:
            return part
        is_bare = not any(map(part.get, (*PLACES, "file_id")))
        return {"type": "text", "text": self._next_listed() if is_bare else self._mark(part)}

    def _next_listed(self) -> str:
        if not self._listed:
            raise InputError('a turn shows an image that the record does not hold; list it under "images".')
        return self._mark(self._listed.pop(0))

    def _is_here(self, value: Any) -> bool:
        try:
            self._source(value)
        except InputError:
            return False
        return True

    def _mark(self, value: Any) -> str:
        source = self._source(value)
        if (source.stat().st_size if isinstance(source, Path) else len(source)) > MOST_BYTES:
            raise InputError(f"an image is over the limit of {MOST_BYTES // 10**6} MB; scale it down.")
        key = hashlib.sha256(source.read_bytes() if isinstance(source, Path) else source).hexdigest()[:16]
        self.images[key] = Image(key, source)
        return mark(key)

    def _source(self, value: Any) -> Path | bytes:
        if isinstance(value, bytes):
            return value
        if isinstance(value, dict) and isinstance(value.get("data"), str):
            return _from_base64(value["data"])
        if isinstance(value, dict):
            return self._source(next(filter(None, map(value.get, PLACES)), None))
        if hasattr(value, "save"):  # the datasets library has decoded it
            saved = io.BytesIO()
            value.convert("RGB").save(saved, "PNG")
            return saved.getvalue()
        if not isinstance(value, str) or WEB_URL.match(value):
            raise InputError("an image is not in the data, and none is downloaded; save it, and give its path.")
        if DATA_URL.match(value):
            return _from_base64(value.partition(",")[2])
        path = self._folder / value.strip().removeprefix("file://").replace("\\", "/")
        if len(value) > MOST_NAME_CHARACTERS or not os.path.isfile(path):  # noqa: PTH113 (it never raises)
            raise InputError(f"the image {value[:80]!r} is not a file; give its path from the data's folder.")
        return path


def held_bytes(images: Iterable[Image]) -> int:
    return sum(len(image.source) for image in images if isinstance(image.source, bytes))


def _parsed_if_it_has_images(cell: Any) -> Any:
    """A table's cell holds a chat as JSON."""
    has_part = isinstance(cell, str) and any(f'"{kind}"' in cell for kind in PART_TYPES) and '"role"' in cell
    return structured(cell) if has_part else cell


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(text)
    except (ValueError, TypeError) as error:
        raise InputError(f"an image is not valid base64 ({reason(error)}); log it whole.") from None
