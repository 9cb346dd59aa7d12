"""The kinds of value that options take: counts and shares, sizes, devices and paths."""

import math
import os
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from trimtab.system.paths import expanded

Scheme = Literal["w4a16", "w8a16", "fp8", "nvfp4"]  # of compressed-tensors
FEWEST_TOKENS = 128  # to calibrate on
NUMBER = r"\d+(?:\.\d+)?"
UNITS = {"B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("B", 1000), ("IB", 1024))
}


def count_of(amount: str, total: int, rounding: Callable[[Fraction], int] = math.floor) -> int:
    """Resolve a count or a share of `total`. By default a share rounds down, so that it is never exceeded."""
    return rounding(Fraction(amount[:-1]) * total / 100) if amount.endswith("%") else int(amount)


def share_of(share: str) -> float:
    return float(Fraction(share[:-1]) / 100)


def bytes_of(size: str) -> int:
    found = re.fullmatch(rf"({NUMBER}) ?([A-Z]+)", size.upper())
    if not found or found[2] not in UNITS:
        raise ValueError(f"{size!r} is not a size; write it with a unit, like 1.5GB or 800MiB")
    return int(Fraction(found[1]) * UNITS[found[2]])


def _amount(value: Any) -> str:
    text = str(value).strip()
    if not re.fullmatch(rf"\d+|{NUMBER}%", text):
        raise ValueError(f"{text!r} is ambiguous; write a count like 16 or a share like 50%")
    if text.endswith("%") and Fraction(text[:-1]) > 100:
        raise ValueError(f"{text} is more than the model has; write a share up to 100%")
    return text


def _amount_or_auto(value: Any) -> str:
    return "auto" if str(value).strip().lower() == "auto" else _amount(value)


def _share(value: Any) -> str:
    text = str(value).strip()
    if not re.fullmatch(rf"{NUMBER}%", text):
        raise ValueError(f"{text!r} is not a share; write one like 40%, or 0% for none")
    return _amount(text)


def _size(size: str) -> str:
    bytes_of(size)
    return size


def _sizes(value: Any) -> str:
    sizes = [size.strip() for size in (value if isinstance(value, list | tuple) else str(value).split(","))]
    if len(set(map(bytes_of, sizes))) < len(sizes):
        raise ValueError(f"{value!r} names one size twice; give each once")
    return ",".join(sorted(sizes, key=bytes_of))


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"{name!r} is not a device; use auto, cpu, cuda or cuda:N")
    return name


def _layers(value: Any) -> list[int]:
    layers = set[int]()
    for part in ",".join(map(str, value if isinstance(value, list | tuple | range) else [value])).split(","):
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise ValueError(f"{part!r} is not a layer or a range; write them like 4,8,16-25, counting from 0")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(layers)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


Name = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
OneOrMore = BeforeValidator(listed)
Names = Annotated[list[Name], OneOrMore]
Amount = Annotated[str, BeforeValidator(_amount)]
AmountOrAuto = Annotated[str, BeforeValidator(_amount_or_auto)]
Lowered = BeforeValidator(lambda value: str(value).strip().lower())
Layers = Annotated[list[int], BeforeValidator(lambda value: [] if value == [] else _layers(value))]
Share = Annotated[str, BeforeValidator(_share)]
Size = Annotated[str, AfterValidator(_size)]
Sizes = Annotated[str, BeforeValidator(_sizes)]  # ascending, with commas between
Location = Annotated[Path, AfterValidator(expanded)]
Device = Annotated[str, AfterValidator(_device)]
