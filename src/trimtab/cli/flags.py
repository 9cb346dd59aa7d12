"""Makes a flag from a field of a command's options."""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

ARGUMENTS = ("model", "original", "candidate", "response", "cache", "probe", "decider", "bundle", "small", "large")
# A flag's metavar follows from its choices or its type, or for text from its name.
METAVARS: dict[str, list[object]] = {
    "N": [int],
    "X": [float],
    "LIST": [list[int]],
    "PATH": [Path, "data", "holdout", "sae"],
    "SIZE": ["size", "state_memory", "memory", "max_body"],
    "N|N%": ["keep", "experts", "neurons", "layers", "vocabulary", "protect", "max_skip_rate", "max_drop"],
    "N%": ["sparsity", "skip_experts"],
    "TEXT": ["prompt", "system", "stop", "text"],
    "MODEL": ["reference", "against", "teacher", "base"],
    "HOW": ["draft"],
    "URL": ["judge"],
    "KEY": ["api_key"],
    "HOST": ["allowed_host"],
}
MOST_CHOICES_IN_METAVAR = 3


def switch(description: str) -> FieldInfo:
    return FieldInfo(annotation=bool, default=False, description=description)


def parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Values reach the options as text, so that Python and the command line refuse them alike."""
    kind: Any = str
    if field.annotation is bool:
        kind = bool
    elif _takes_several(field):
        kind = list[str]

    default = field.default
    if field.is_required():
        default = inspect.Parameter.empty
    elif default == []:
        default = None

    if name in ARGUMENTS and field.is_required():
        info = typer.Argument(help=field.description, metavar=name.upper())
    else:
        info = typer.Option(f"--{name.replace('_', '-')}", help=_help(field), metavar=_metavar(name, field))
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def _takes_several(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is list or list[str] in get_args(field.annotation)


def _help(field: FieldInfo) -> str:
    sentences = [field.description or ""]
    choices = _choices(field.annotation)
    if len(choices) > MOST_CHOICES_IN_METAVAR:
        sentences.append(f"One of: {', '.join(choices)}.")
    if _takes_several(field) and field.annotation != list[int]:
        sentences.append("May be given several times.")
    return " ".join(sentences)


def _metavar(name: str, field: FieldInfo) -> str:
    choices = _choices(field.annotation)
    if 0 < len(choices) <= MOST_CHOICES_IN_METAVAR:
        return "|".join(choices)
    kind: Any = field.annotation
    while get_origin(kind) and get_origin(kind) is not list:  # through Annotated and unions
        kind = get_args(kind)[0]
    return next((metavar for metavar, keys in METAVARS.items() if kind in keys or name in keys), "NAME")


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]
