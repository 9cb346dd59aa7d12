"""The commands. Their flags are made from the options' fields; torch is imported only once work starts."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

import trimtab
from trimtab.cli.dialogue import Dialogue
from trimtab.errors import CheckFailed, InputError
from trimtab.options import FIELDS, Options
from trimtab.system.terminal import is_first_rank, note

FAILED = 1
BAD_INPUT = 2
ARGUMENTS = ("model", "original", "candidate", "response", "cache", "probe", "decider", "bundle", "small", "large")
# A flag's metavar follows from its type, or for text from its name.
METAVARS: dict[str, list[object]] = {
    "N": [int],
    "X": [float],
    "LIST": [list[int]],
    "PATH": [Path, "data", "holdout", "sae"],
    "SIZE": ["size", "state_memory", "memory", "max_body"],
    "N|N%": ["keep", "experts", "neurons", "layers", "vocabulary", "protect", "max_skip_rate", "max_drop"],
    "N%": ["sparsity", "skip_experts"],
    "TEXT": ["prompt", "system", "stop", "text"],
    "MODEL": ["reference", "against", "teacher"],
    "HOW": ["draft"],
    "URL": ["judge"],
    "KEY": ["api_key"],
}

# The command `a b` is the function `trimtab.a_b`, which takes `trimtab.ABOptions`.
COMMANDS = {
    "shrink": "Fit a model to a size on your data, and measure what it kept.",
    "observe": "Record what a model's experts, neurons and layers do on your data.",
    "gate": "Measure what a candidate lost: its KL, and the tasks that it gets right.",
    "export": "Write a checkpoint as a GGUF, or a decider as a LiteRT bundle.",
    "train": "Fine-tune with LoRA, or heal a pruned model from its original.",
    "fit": "Estimate whether a model fits this machine, and how fast it would decode.",
    "run": "Answer one prompt.",
    "chat": "Chat, one message a line. Ctrl-C stops an answer, and Ctrl-D leaves.",
    "bench": "Measure prefill, decoding and peak memory.",
    "tune": "Find the fastest way to decode within a loss, and store it in the GGUF.",
    "route": "Fit a rule that sends a small model's hard prompts on to a large one.",
    "serve": "Answer OpenAI's API, with proofs if you ask, or a decider's requests.",
    "verify": "Check by its receipt that this model wrote a response.",
    "cache": "Show what the cache holds, or clear it.",
    "features train": "Train a small TopK SAE for each of some layers.",
    "features cache": "Store each token's strongest features, with its label.",
    "features probe": "Train a topic tagger on a cache, and a dense baseline.",
    "features tag": "Show the topics that a probe finds in new text.",
    "features audit": "List the features that faded or vanished in a candidate.",
    "decide train": "Train a pointer head and a LoRA on labelled requests.",
    "decide ask": "Answer requests.",
    "decide eval": "Measure accuracy and calibration on labelled requests.",
    "device rows": "Cut a device's fixtures from a float32 oracle.",
    "device run": "Run and time the fixtures here, as a phone's app would.",
}
DETAILED = ("shrink", "gate", "export", "train")
DETAILS = "Also print the tables of KL, and of any types and sizes, and the negative control."
GROUPS = {
    "features": "Train sparse autoencoders, cache their features, probe them, and audit a cut.",
    "decide": "Train a model to choose among options, ask it, and measure it.",
    "device": "Check that a phone computes what the desktop did.",
}


class _Command(TyperCommand):
    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """Say so when a flag that takes one value is given twice. The last counts, but a field would lose data."""
        for flag, count in Counter(self.make_parser(context).parse_args(list(arguments))[2]).items():
            if count > 1 and flag.name in FIELDS:
                cure = "give it once, or name two columns with --prompt-field and --answer-field"
                note(f"Error: {flag.opts[0]} is given {count} times, and takes one name; {cure}.", from_any_rank=True)
                raise typer.Exit(BAD_INPUT)
            if count > 1 and not flag.multiple and not getattr(flag, "is_flag", False):
                note(f"{flag.opts[0]} is given {count} times, and only the last counts.")
        return super().parse_args(context, arguments)


def make_app(first_word: str | None = None) -> typer.Typer:
    """Return the command line. If its first word names a command or a group, the others are not even imported."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="Shrink an open LLM to your own work, measure what it kept, and run it.")(lambda: None)
    groups = {"": app}
    for name, summary in GROUPS.items():
        groups[name] = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
        app.add_typer(groups[name], name=name, help=summary)
    for name in [name for name in COMMANDS if name.split()[0] == first_word] or COMMANDS:
        group, _, last = name.rpartition(" ")
        groups[group].command(last, cls=_Command, help=COMMANDS[name])(_command(name))
    return app


def _command(name: str) -> Callable[..., None]:
    options: type[Options] = getattr(trimtab, f"{name.title().replace(' ', '')}Options")

    def command(**flags: Any) -> None:
        json = flags.pop("json")
        details = flags.pop("details", False)
        try:
            chosen = options(**{flag: value for flag, value in flags.items() if value is not None})
            with Dialogue(silent=json) as dialogue:
                listeners: list[object] = [dialogue.say, dialogue.think]
                streams = {"run": listeners, "chat": [dialogue.turns(), *listeners]}
                result = getattr(trimtab, name.replace(" ", "_"))(chosen, *streams.get(name, []))
        except BrokenPipeError:  # the reader has had enough, which typer takes quietly
            raise
        except (InputError, OSError) as error:
            note("Error: " + " ".join(str(error).splitlines()), from_any_rank=True)
            raise typer.Exit(FAILED if isinstance(error, CheckFailed) else BAD_INPUT) from None
        except (MemoryError, RuntimeError) as error:
            # torch reports a failed allocation as a RuntimeError, in different words on each device.
            if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
                raise
            note(f"Error: there is not enough memory; {_memory_cure(flags)}.", from_any_rank=True)
            raise typer.Exit(BAD_INPUT) from None
        if not is_first_rank():
            return
        if json:
            print(result.model_dump_json(ensure_ascii=True))
        else:
            from trimtab.cli.show import show  # which imports every result

            show(result, details)
        if getattr(result, "passed", None) is False and not getattr(result, "forced", False):
            raise typer.Exit(FAILED)

    fields = dict(options.model_fields)
    if name in DETAILED:
        fields["details"] = _switch(DETAILS)
    fields["json"] = _switch("Print the result as one JSON object.")
    parameters = [_parameter(flag, field) for flag, field in fields.items()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _switch(description: str) -> FieldInfo:
    return FieldInfo(annotation=bool, default=False, description=description)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Make a field's flag. Values reach the options as text, so Python and the command line refuse them alike."""
    kind: Any = bool if field.annotation is bool else list[str] if get_origin(field.annotation) is list else str
    if name in ARGUMENTS and field.is_required():
        info = typer.Argument(help=field.description, metavar=name.upper())
    else:
        info = typer.Option(f"--{name.replace('_', '-')}", help=field.description, metavar=_metavar(name, field))
    default = inspect.Parameter.empty if field.is_required() else None if field.default == [] else field.default
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def _metavar(name: str, field: FieldInfo) -> str:
    kind: Any = field.annotation
    while get_origin(kind) and get_origin(kind) is not list:  # through Annotated and unions
        kind = get_args(kind)[0]
    return next((metavar for metavar, keys in METAVARS.items() if kind in keys or name in keys), "NAME")


def _memory_cure(flags: dict[str, Any]) -> str:
    """Advise only what this command offers. A LiteRT export loads the model whole, and refuses --state-memory."""
    if "state_memory" in flags and flags.get("to") != "litert":
        return "lower --state-memory, or use a device with more"
    return "lower --context, or use a smaller model" if "context" in flags else "free some, or use a smaller model"
