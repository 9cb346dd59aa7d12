"""Keeps a special token that a message spells out from being read as that token."""

import re
from collections.abc import Iterable
from typing import Any

GUARD = "\ufdd0"  # a Unicode noncharacter, which is taken out again before encoding


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def guarded(value: Any, special: re.Pattern[str]) -> Any:
    """A copy of JSON-like data, with `GUARD` inside each special token."""
    if isinstance(value, str):
        return special.sub(lambda found: found[0][0] + GUARD + found[0][1:], value)
    if isinstance(value, dict):
        return {guarded(key, special): guarded(inner, special) for key, inner in value.items()}
    return [guarded(inner, special) for inner in value] if isinstance(value, list) else value
