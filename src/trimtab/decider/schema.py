"""Requests and answers, in the schema of Kev's `POST /v1/systemone`."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, Field, model_validator

from trimtab.server.fail_fast import FailsFast

MOST_OPTIONS = 255
MOST_NESTING = 32
Probabilities = NDArray[np.float64]


def _checked(value: Any) -> Any:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        inner = [member for member in level if isinstance(member, dict | list)]
        level = [member for item in inner for member in (item.values() if isinstance(item, dict) else item)]
    if inner:
        raise ValueError(f"it nests deeper than {MOST_NESTING} levels")
    as_text(value).encode()  # half of a surrogate pair raises a ValueError
    return value


Content = Annotated[Any, AfterValidator(_checked)]
Name = Annotated[str, AfterValidator(_checked)]


def as_text(value: Any, depth: int = 0) -> str:
    """Render JSON as the model reads it: "key: value" and "- item" lines, two spaces deeper at each level."""
    if isinstance(value, dict):
        gaps = ("\n" if isinstance(item, dict | list) else " " for item in value.values())
        lines = [f"{key}:{gap}{as_text(item, depth + 1)}" for (key, item), gap in zip(value.items(), gaps, strict=True)]
    elif isinstance(value, list):
        lines = ["- " + (item if isinstance(item, str) else as_text(item, depth + 1).lstrip()) for item in value]
    else:
        return "" if value is None else str(value)
    return "\n".join("  " * depth + line for line in lines)


def _described(name: str, description: Any) -> str:
    return name if description in (None, "") else f"{name}: {as_text(description)}"


class _Question(FailsFast, BaseModel):
    instructions: Content = None
    label: Any = None  # for training and evaluation

    @property
    def keys(self) -> list[str]:
        raise NotImplementedError

    @property
    def label_index(self) -> int | None:
        return None if self.label is None else self.keys.index(self._label_key())

    def _label_key(self) -> str:
        """Return the label as a key. `true` and 1.0, as tools write them, stand for "true" and "1"."""
        text = str(self.label)
        return text if text in self.keys or isinstance(self.label, str) else text.lower().removesuffix(".0")

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        if self.label is not None and self._label_key() not in self.keys:
            raise ValueError(f"the label {str(self.label)[:40]!r} is not one of {', '.join(self.keys)[:80]}")
        return self

    def _distribution(self, probabilities: Probabilities, confidence: Any) -> dict[str, Any]:
        by_key = {key: round(float(probability), 4) for key, probability in zip(self.keys, probabilities, strict=True)}
        return {"probabilities": by_key, "confidence": round(float(max(0, confidence)), 4)}


class Noul(_Question):
    type: Literal["noul"]
    criteria: dict[Literal["false", "true"], Content] | None = None

    @property
    def keys(self) -> list[str]:
        return ["false", "true"]

    @property
    def options(self) -> list[str]:
        given = self.criteria or {}
        return [_described("no", given.get("false")), _described("yes", given.get("true"))]

    def answer(self, probabilities: Probabilities) -> dict[str, Any]:
        return {"type": self.type, "noul": round(float(probabilities[1]), 4)}


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    criteria: dict[Name, Content] = Field(min_length=1, max_length=MOST_OPTIONS)

    @property
    def keys(self) -> list[str]:
        return list(self.criteria)

    @property
    def options(self) -> list[str]:
        return [_described(*pair) for pair in self.criteria.items()]

    def answer(self, probabilities: Probabilities) -> dict[str, Any]:
        count = len(probabilities)
        confidence = (count * float(probabilities.max()) - 1) / (count - 1) if count > 1 else 1
        choice = self.keys[probabilities.argmax()]
        return {"type": self.type, "choice": choice, **self._distribution(probabilities, confidence)}


class ScoreQuestion(_Question):
    type: Literal["score"]
    criteria: list[Content] = Field(min_length=1, max_length=MOST_OPTIONS)

    @property
    def keys(self) -> list[str]:
        return list(map(str, range(len(self.criteria))))

    @property
    def options(self) -> list[str]:
        return list(map(as_text, self.criteria))

    def answer(self, probabilities: Probabilities) -> dict[str, Any]:
        levels = np.arange(len(probabilities))
        from_mode = probabilities @ abs(levels - probabilities.argmax())
        if_uniform = abs(levels - levels.mean()).mean()
        return {
            "type": self.type,
            "score": round(float(probabilities @ levels), 4),
            "legend": dict(zip(self.keys, self.options, strict=True)),
            **self._distribution(probabilities, 1 - from_mode / (if_uniform or 1)),
        }


Question = Noul | ChoiceQuestion | ScoreQuestion


class DecisionRequest(FailsFast, BaseModel):
    id: Name | int | None = None  # it names the request's rows in a device's files
    state: Content
    model: Name = "kev-latest"
    questions: dict[Name, Annotated[Question, Field(discriminator="type")]] = Field(min_length=1)


def labels_of(requests: Iterable[DecisionRequest]) -> list[int]:
    """Return the index of each question's labelled option, in the order of their rows."""
    return [question.label_index or 0 for request in requests for question in request.questions.values()]


class Usage(BaseModel):
    input_tokens: int  # the state counts once
    output_tokens: int  # of the answers' JSON


class DecisionResponse(BaseModel):
    model: str
    answers: dict[str, dict[str, Any]]
    usage: Usage
    latency_ms: float
