"""The value of `--lengths`: how many tokens each LiteRT graph takes."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from trimtab.decider.device.files import LENGTH_STEP


def _lengths(value: Any) -> list[int]:
    parts = [
        part.strip() for one in (value if isinstance(value, list | tuple) else [value]) for part in str(one).split(",")
    ]
    if bad := [part for part in parts if not re.fullmatch(r"[1-9]\d{0,6}", part) or int(part) % LENGTH_STEP]:
        raise ValueError(f"{bad[0]!r} is not a multiple of {LENGTH_STEP}; write lengths like 128,512")
    return sorted(set(map(int, parts)))


Lengths = Annotated[list[int], BeforeValidator(_lengths)]
