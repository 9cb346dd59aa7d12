"""The route file, which names two models by their place and their hash, and holds the rule between them."""

import math
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import Field

from trimtab.engine.confidence import ConfidenceRule
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.loading import open_gguf
from trimtab.engine.lossy_config import Data
from trimtab.errors import InputError, TooLong
from trimtab.models.hub import hub_name
from trimtab.system.manifests import read_manifest
from trimtab.system.paths import expanded
from trimtab.text.reasoning import Effort

OPENING_BYTES = 4096  # in which a route file says what it is


class Member(Data):
    name: str = Field(min_length=1)  # as replies give it. For a model on the hub, its name there
    path: str | None  # from the route file's folder. None for a model on the hub
    sha256: str = Field(pattern="^[0-9a-f]{64}$")  # of its GGUF, as in a receipt

    @classmethod
    def of(cls, model: str, name: str, sha256: str, route: Path) -> Self:
        if hub_name(model):
            return cls(name=model, path=None, sha256=sha256)
        path = expanded(model).absolute()  # a link to a file stays one, since it moves with the route
        place = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        return cls(name=name, path=Path(os.path.relpath(place, route.parent.resolve())).as_posix(), sha256=sha256)

    def open(self, route: Path) -> GgufModel:
        """Open the model where the route says that it is, or else beside the route. Refuse one that has changed."""
        found = self.name
        if self.path is not None:
            folder = route.resolve().parent
            places = [Path(os.path.normpath(folder / self.path)), folder / Path(self.path).name]
            found = next(filter(os.path.exists, map(str, places)), "")
            if not found:
                raise InputError(f"{route} needs {places[0]}, which does not exist; move its models with it.")
        model = open_gguf(found)
        if model.file.sha256() != self.sha256:
            raise InputError(f"{found} has changed since {route} was fitted; restore it, or run `trimtab route` again.")
        return model


class Stage(NamedTuple):
    """One of the models that are tried in turn. The last has no rule, so its answer is always kept."""

    name: str
    model: GgufModel
    rule: ConfidenceRule | None = None
    reasoning_effort: Effort | None = None  # at which a route was fitted


class Route(Data):
    format: Literal["trimtab-route"] = "trimtab-route"
    format_version: Literal[1] = 1
    small: Member
    large: Member
    rule: ConfidenceRule
    reasoning_effort: Effort | None = None


def is_route(model: str) -> bool:
    """Say whether a MODEL argument means a route file, which may have any name."""
    path = expanded(model)
    if not os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for too long a name)
        return False
    with path.open("rb") as file:
        opening = file.read(OPENING_BYTES)
    return b'"trimtab-route"' in opening and not opening.startswith(b"GGUF")


def read_route(path: Path) -> Route:
    return read_manifest(path, Route, "trimtab route")


def open_route(path: Path) -> list[Stage]:
    """Check both models, and return those that can come to answer, the small one first."""
    route = read_route(path)
    small = Stage(route.small.name, route.small.open(path), route.rule, route.reasoning_effort)
    large = Stage(route.large.name, route.large.open(path), None, route.reasoning_effort)
    return [large] if route.rule.threshold == math.inf else [small, large]


def sending_on_if_too_long(rule: ConfidenceRule | None) -> AbstractContextManager[None]:
    """Leave a block quietly if its prompt does not fit a model that has a rule, and so has another after it."""
    return suppress(TooLong) if rule else nullcontext()
