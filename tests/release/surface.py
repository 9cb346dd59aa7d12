"""Describes the public surface as facts, so that "the surface only grew" is a comparison of sets.

A fact that starts with "needs" is a demand on the caller, and may go. Every other fact is an offer, and must stay. Of a
release, only what its user docs show is kept.
"""

import dataclasses
import inspect
import re
from collections import defaultdict

import typer
from pydantic import BaseModel

import trimtab
import trimtab.proofs
from trimtab.cli.app import app

# The forms of value that the docs show. Each option that does not take just any text is offered all of them.
VALUES = [
    *(
        16,
        1024,
        0.5,
        "12.5%",
        "100%",
        "1.5GB",
        "800MiB",
        "auto",
        "4,8,16-18",
        "128,512",
        "cpu",
        "cuda",
        "cuda:1",
        "gpu",
    ),
    *("fp16", "fp32", "gguf", "litert", "checkpoint", "f16", "q8_0", "q4_0", "Q4_K_M", "iq2_m", "int8", "int4"),
    *("off", "static", "calibrated", "adaptive", "small", "medium", "big", "quick", "normal", "best"),
    *("exact", "contains", "number", "choice", "json", "none", "low", "high"),
]
ANY_TEXT = "any text"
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


def names_in_user_docs(checkout):
    """Return every word that a checkout's manual sets as code."""
    pages = [checkout / "README.md", *(checkout / "docs").rglob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    code = re.findall(r"```.*?```|`[^`\n]+`|\n    [^\n]+", text, re.DOTALL)
    return set(re.findall(r"\w+", " ".join(code)))


def describe(shown=None):
    """Return the facts about each public name and command. With `shown`, members and keys are only those in it."""
    facts = defaultdict(set)
    for module in (trimtab, trimtab.proofs):
        for name in module.__all__:
            value = getattr(module, name)
            facts[module.__name__].add(f"exports {name}")
            for subject, fact in _class(name, value) if inspect.isclass(value) else _function(name, value):
                if shown is None or _names_in(subject, fact) <= shown:
                    facts[subject].add(fact)
    for subject, fact in _command("$ trimtab", typer.main.get_command(app)):
        facts[subject].add(fact)
    return facts


def _names_in(subject, fact):
    """Return the members, keys and parameters that a fact is about. An option is shown as its flag."""
    owner, _, member = subject.partition(".")
    names = set(re.findall(r"^has (\w+)", fact) + re.findall(r"^takes (\w+) by name", fact))
    if member and not owner.endswith("Options"):
        names.add(member)
    if fact.startswith("."):
        names.update(re.findall(r"\.(\w+)", fact.partition(" ")[0]))
    return names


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
            yield name, f"takes an argument at {place}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield name, f"takes {parameter.name} by name"
        if parameter.default is parameter.empty:
            yield name, f"needs an argument at {place}"
        elif not callable(parameter.default):
            yield name, f"the argument at {place} defaults to {parameter.default!r}"


def _class(name, cls):
    if name.endswith("Options"):
        yield from _options(name, cls)
        return
    inherited = {*dir(BaseModel), *dir(Exception)}
    for member in (one for one in dir(cls) if not one.startswith("_") and one not in inherited):
        yield name, f"has {member}"
        method = getattr(cls, member)
        if inspect.isroutine(method):
            yield from _function(f"{name}.{member}", method)
    if dataclasses.is_dataclass(cls):
        yield from ((name, f"has {field.name}") for field in dataclasses.fields(cls))
        yield from _function(name, cls)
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
        companions = [required | more for more in COMPANIONS.get(name, [{}])]
        if any(_takes(cls, others | {key: ANY_TEXT}) for others in companions):
            yield f"{name}.{key}", "takes any text"
            continue
        for value in VALUES:
            if any(_takes(cls, others | {key: value}) for others in companions):
                yield f"{name}.{key}", f"takes {value!r}"


def _takes(cls, values):
    try:
        cls(**values)
    except (trimtab.InputError, TypeError):  # 67c696f refuses topics=16 with the latter
        return False
    return True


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
