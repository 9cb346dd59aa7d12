"""Gives a call's arguments the types that its function's JSON schema names."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from trimtab.text.literals import python_value

Types = dict[str, list[str]]  # the JSON types that each parameter may have. None listed means any

MOST_BRANCHES = 100  # that are read of one schema, so that no schema takes long
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Unquoted(str):
    """An argument that stood between tags, where only the schema tells 7 from "7"."""


def parameter_types(parameters: dict[str, Any]) -> Types:
    found: dict[str, set[str]] = {}
    for branch in _branches(parameters, parameters):
        properties = branch.get("properties")
        for name, schema in properties.items() if isinstance(properties, dict) else ():
            found.setdefault(name, set()).update(*map(_types_named, _branches(schema, parameters)))
    return {name: sorted(types) for name, types in found.items()}


def cast(value: Any, types: Collection[str]) -> Any:
    """Return the value in one of the types, where it can be read so. Unquoted text that is none is a ValueError."""
    if isinstance(value, Unquoted):
        with suppress(ValueError):
            read = python_value(value)
            if _fits(read, types) and not isinstance(read, str):
                return read
            if types and "string" not in types:
                return cast(read, types)
        if not _fits("", types):
            raise ValueError("not of the schema's type")
        return str(value)
    if _fits(value, types):
        return value
    if isinstance(value, str):
        with suppress(ValueError):
            read = python_value(value)
            return read if _fits(read, types) else value
    return json.dumps(value) if type(value) in (int, float) and "string" in types else value


def _fits(value: Any, types: Collection[str]) -> bool:
    kind = _type_of(value)
    return not types or kind in types or (kind == "integer" and "number" in types)


def _type_of(value: Any) -> str:
    return JSON_TYPES.get(type(value), "null")


def _types_named(schema: dict[str, Any]) -> list[str]:
    """Return the types that a schema names itself, or implies by its values."""
    named = schema.get("type") or list(map(_type_of, _listed(schema.get("enum"))))
    implied = [_type_of(schema["const"])] if "const" in schema else []
    if schema.get("nullable") is True:
        implied.append("null")
    if "properties" in schema:
        implied.append("object")
    return [kind for kind in (*_listed(named), named, *implied) if kind in (*JSON_TYPES.values(), "null")]


def _branches(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a schema and those that it stands for, through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    queue = [schema]
    for branch in islice(queue, MOST_BRANCHES):
        if isinstance(branch, dict):
            yield branch
            queue += [_referred(branch["$ref"], root)] if isinstance(branch.get("$ref"), str) else []
            queue += [inner for key in ("anyOf", "oneOf", "allOf") for inner in _listed(branch.get(key))]


def _referred(pointer: str, root: Any) -> Any:
    for key in pointer.split("/", MOST_BRANCHES)[1:]:
        keyed = {str(place): member for place, member in enumerate(_listed(root))} if isinstance(root, list) else root
        root = keyed.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(keyed, dict) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value[:MOST_BRANCHES] if isinstance(value, list) else []
