"""Describes the public surface as facts, so that "the surface only grew" is a comparison of sets.

A fact that starts with "needs" is a demand on the caller, and may go. Every other fact is an offer, and must stay.
"""

import dataclasses
import inspect
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import typer
from pydantic import BaseModel

import trimtab
import trimtab.proofs
from trimtab.cli.app import app

# Each option is offered each of these values. Validators accept more than a field's type says, and convert it.
VALUES = [
    *(None, True, False, -1, 0, 1, 16, 128, 256, 1024, 65535, 2**63 - 1, 0.0, 1e-6, 0.5, 1.0, 2.5),
    *("", "a", "16", "0.5", "0%", "12.5%", "100%", "1.5GB", "800 MiB", "4,8,16-18", "128,512", "math,code"),
    *("cpu", "gpu", "cuda", "cuda:1", "fp16", "fp32", "gguf", "litert", "f16", "q8_0", "q4_0", "int8", "int4"),
    *("off", "static", "calibrated", "adaptive", "small", "medium", "big"),
    *(Path("a"), [], ["a", "b"], [Path("a")], ("a", "b"), [128, 512], range(2)),
]
REQUIRED = {"layers": "1"}  # any other required option is "a"
# Options that are valid only beside others are tried beside each of these.
COMPANIONS = {
    "ShrinkOptions": [{"data": "a", "out": "a", "experts": 2}, {"data": "a", "dry_run": True, "keep": "50%"}],
    "ExportOptions": [{}, {"data": "a"}, {"to": "litert"}],
    "GateOptions": [{}, {"sae": "a"}],
    "ServeOptions": [{}, {"toploc_verification": True}],
    "DeviceRunOptions": [{}, {"accelerator": "gpu"}],
    "FeaturesTagOptions": [{"text": "a"}, {"data": "a"}],
}


def describe():
    """Return the facts about each public name, field, method and command."""
    facts = defaultdict(set)
    for module in (trimtab, trimtab.proofs):
        for name in module.__all__:
            value = getattr(module, name)
            facts[module.__name__].add(f"exports {name}")
            for subject, fact in _class(name, value) if inspect.isclass(value) else _function(name, value):
                facts[subject].add(fact)
    for subject, fact in _command("$ trimtab", typer.main.get_command(app)):
        facts[subject].add(fact)
    return facts


def broken(then, now):
    """Return the offers about one subject that went, and the demands that came."""
    went = {fact for fact in then - now if not fact.startswith("needs")}
    widened = {fact for fact in went if " may be " in fact and f"{fact.partition(' may be ')[0]}: string" in now}
    return sorted(went - widened) + sorted(fact for fact in now - then if fact.startswith("needs"))


def _function(name, function):
    yield name, "can be called"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield name, f"takes {parameter.kind.description} arguments"
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield name, f"takes {parameter.name} at {place}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield name, f"takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            yield name, f"needs {parameter.name}"
        elif not callable(parameter.default):
            yield name, f"{parameter.name} defaults to {parameter.default!r}"


def _class(name, cls):
    public = {getattr(trimtab, one): one for one in trimtab.__all__} | {BaseModel: "BaseModel", Exception: "Exception"}
    yield from ((name, f"is a {public[base]}") for base in cls.__mro__ if base in public)
    inherited = {*dir(BaseModel), *dir(Exception)}
    for member in (one for one in dir(cls) if not one.startswith("_") and one not in inherited):
        yield name, f"has {member}"
        method = getattr(cls, member)
        if inspect.isroutine(method):
            yield from _function(f"{name}.{member}", method)
    if dataclasses.is_dataclass(cls):
        yield from ((name, f"has {field.name}") for field in dataclasses.fields(cls))
        yield from _function(name, cls)
    elif name.endswith("Options"):
        yield from _options(name, cls)
    elif issubclass(cls, BaseModel):
        schema = cls.model_json_schema(mode="serialization")
        yield from ((name, fact) for fact in _fields("", schema, schema.get("$defs", {})))


def _options(name, cls):
    required = {key: REQUIRED.get(key, "a") for key, field in cls.model_fields.items() if field.is_required()}
    yield from ((name, f"needs {key}") for key in required)
    for key, field in cls.model_fields.items():
        if key not in required:
            default = field.get_default(call_default_factory=True)
            yield f"{name}.{key}", f"defaults to {default:g}" if type(default) is float else f"defaults to {default!r}"
        for companions in COMPANIONS.get(name, [{}]):
            for value in VALUES:
                with suppress(trimtab.InputError, TypeError):  # the release refuses topics=None with the latter
                    taken = getattr(cls(**required | companions | {key: value}), key)
                    yield f"{name}.{key}", f"takes {value!r}" + ("" if taken == value else f" as {taken!r}")


def _fields(path, schema, definitions, within=()):
    """Yield the type of each field in a JSON schema, by its path. The names of nested classes are left out."""
    if schema.get("$ref") in within:  # a class that holds one of itself
        return
    if "$ref" in schema:
        within = (*within, schema["$ref"])
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    choices = schema.get("enum", [schema["const"]] if "const" in schema else [])
    if choices:
        yield from (f"{path} may be {choice!r}" for choice in choices)
    elif "type" in schema:
        yield f"{path or '.'}: {schema['type']}"
    inner = [(path, one) for one in schema.get("anyOf", [])]
    inner += [(f"{path}.{key}", one) for key, one in schema.get("properties", {}).items()]
    inner += [(f"{path}[{place}]", one) for place, one in enumerate(schema.get("prefixItems", []))]
    inner += [(f"{path}[]", schema.get(key)) for key in ("items", "additionalProperties")]
    for inner_path, one in inner:
        if isinstance(one, dict):
            yield from _fields(inner_path, one, definitions, within)


def _command(name, command):
    yield name, "is a command"
    for word, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {word}", inner)
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        for label in [f"argument {arguments.index(one)}, {one.name}"] if one in arguments else one.opts:
            yield name, f"takes {label}" + (" with no value" if getattr(one, "is_flag", False) else "")
            if one.multiple:
                yield name, f"repeats {label}"
            if one.required:
                yield name, f"needs {label}"
