"""Reads the JSON that trimtab stores, whose `format_version` is checked before anything else."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from trimtab.errors import InputError, reason

Manifest = TypeVar("Manifest", bound=BaseModel)


def read_manifest(path: Path, kind: type[Manifest], maker: str) -> Manifest:
    """`maker` is the command that writes such a file."""
    if not path.is_file():
        raise InputError(f"{path} does not exist; name what `{maker}` wrote.")
    return parse_manifest(path, path.read_bytes(), kind, maker)


def parse_manifest(path: object, text: str | bytes, kind: type[Manifest], maker: str) -> Manifest:
    try:
        content, version = json.loads(text), kind.model_fields.get("format_version")
        found = content.get("format_version") if isinstance(content, dict) else None
        if version and isinstance(found, int) and found > version.default:
            raise InputError(f"{path} has format version {found}, from a newer trimtab; upgrade trimtab.")
        return kind.model_validate(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({reason(error)}); restore it, or run `{maker}` again.") from None
