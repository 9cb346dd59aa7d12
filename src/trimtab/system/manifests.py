"""Reads the JSON that trimtab stores, whose `format_version` is checked before anything else."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from trimtab.errors import InputError, reason
from trimtab.system.lfs import reject_lfs_pointer

Manifest = TypeVar("Manifest", bound=BaseModel)


def check_version(name: object, stored: object, newest: int) -> None:
    """Refuse parsed JSON whose `format_version` is above `newest`. Whatever else is wrong is left to its schema."""
    found = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(found, int) and found > newest:
        raise InputError(f"{name} has format version {found}, from a newer trimtab; upgrade trimtab.")


def read_manifest(path: Path, kind: type[Manifest], maker: str) -> Manifest:
    """Read and validate a stored JSON file. `maker` is the command that writes one, for the error's cure."""
    if not path.is_file():
        raise InputError(f"{path} does not exist; name what `{maker}` wrote.")
    reject_lfs_pointer(path)
    return parse_manifest(path, path.read_bytes(), kind, maker)


def parse_manifest(path: object, text: str | bytes, kind: type[Manifest], maker: str) -> Manifest:
    try:
        content = json.loads(text)
        version = kind.model_fields.get("format_version")
        if version:
            check_version(path, content, version.default)
        return kind.model_validate(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({reason(error)}); restore it, or run `{maker}` again.") from None
