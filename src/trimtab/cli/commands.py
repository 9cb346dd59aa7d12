"""The command line: each command calls one public function. torch is imported only once work starts."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer
from pydantic import BaseModel
from typer.core import TyperCommand, TyperGroup

import trimtab
from trimtab.cli.dialogue import Dialogue
from trimtab.cli.flags import parameter, switch
from trimtab.cli.sections import COMMAND_GROUPS, COMMAND_SECTIONS, COMMANDS, flag_sections
from trimtab.errors import CheckFailed, InputError
from trimtab.options import FIELDS, Options
from trimtab.system.terminal import is_first_rank, note

FAILED = 1
BAD_INPUT = 2
SUMMARY = "Shrink an open LLM to your own work, measure what it kept, and run it."
DETAILED = ("shrink", "gate", "export", "train")
DETAILS = "Also print the tables of KL divergence, types and sizes, and the negative control."


class _Main(TyperGroup):
    def format_options(self, context: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for heading, summaries in COMMAND_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])
        formatter.write_paragraph()
        formatter.write_text("`trimtab COMMAND --help` lists a command's flags.")


class _Command(TyperCommand):
    def format_options(self, context: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(context)
        arguments = [argument for argument in parameters if argument.param_type_name == "argument"]
        flags = {str(flag.name): flag for flag in parameters if flag not in arguments}
        sections = {"Arguments": [(argument.metavar, argument.help) for argument in arguments]}
        for heading, names in flag_sections(context.command_path.partition(" ")[2], flags):
            sections[heading] = [flags[name].get_help_record(context) for name in names]
        for heading, lines in sections.items():
            if lines:
                with formatter.section(heading):
                    formatter.write_dl(lines)

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """Say so when a flag that takes one value is given twice. The last counts, but a field would lose data."""
        _, _, given = self.make_parser(context).parse_args(list(arguments))
        for flag, count in Counter(given).items():
            if count > 1 and flag.name in FIELDS:
                cure = "give it once, or name two columns with --prompt-field and --answer-field"
                _fail(f"{flag.opts[0]} is given {count} times, and takes one name; {cure}.")
            if count > 1 and not flag.multiple and not getattr(flag, "is_flag", False):
                note(f"{flag.opts[0]} is given {count} times, and only the last counts.")
        return super().parse_args(context, arguments)


def make_app(first_word: str | None = None) -> typer.Typer:
    """Return the command line. If its first word names a command or a group, the others are not even imported."""
    app = typer.Typer(
        name="trimtab",
        cls=_Main,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(help=SUMMARY)(lambda: None)
    groups = {"": app}
    for name, summary in COMMAND_GROUPS.items():
        groups[name] = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
        app.add_typer(groups[name], name=name, help=summary)
    named = [name for name in COMMANDS if name.split()[0] == first_word]
    for name in named or COMMANDS:
        group, _, last_word = name.rpartition(" ")
        groups[group].command(last_word, cls=_Command, help=COMMANDS[name])(_command(name))
    return app


def _command(name: str) -> Callable[..., None]:
    options: type[Options] = getattr(trimtab, f"{name.title().replace(' ', '')}Options")

    def command(**flags: Any) -> None:
        as_json = flags.pop("json")
        details = flags.pop("details", False)
        given = {flag: value for flag, value in flags.items() if value is not None}
        with _errors_as_one_line(flags):
            result = _call(name, options(**given), as_json)
        if is_first_rank():
            _print(result, as_json, details)

    fields = dict(options.model_fields)
    if name in DETAILED:
        fields["details"] = switch(DETAILS)
    fields["json"] = switch("Print the result as one JSON object.")
    parameters = [parameter(flag, field) for flag, field in fields.items()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _call(name: str, options: Options, silent: bool) -> BaseModel:
    function = getattr(trimtab, name.replace(" ", "_"))
    with Dialogue(silent=silent) as dialogue:
        if name == "run":
            return function(options, dialogue.say, dialogue.think)
        if name == "chat":
            return function(options, dialogue.turns(), dialogue.say, dialogue.think)
        return function(options)


def _print(result: BaseModel, as_json: bool, details: bool) -> None:
    if as_json:
        print(result.model_dump_json(ensure_ascii=True))
    else:
        from trimtab.cli.show import show  # which imports every result

        show(result, details)
    if getattr(result, "passed", None) is False and not getattr(result, "forced", False):
        raise typer.Exit(FAILED)


@contextmanager
def _errors_as_one_line(flags: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader has had enough, which typer takes quietly
        raise
    except (InputError, OSError) as error:
        _fail(" ".join(str(error).splitlines()), FAILED if isinstance(error, CheckFailed) else BAD_INPUT)
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation as a RuntimeError, in different words on each device.
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        _fail(f"there is not enough memory; {_memory_cure(flags)}.")


def _fail(message: str, exit_code: int = BAD_INPUT) -> NoReturn:
    note(f"Error: {message}", from_any_rank=True)
    raise typer.Exit(exit_code) from None


def _memory_cure(flags: dict[str, Any]) -> str:
    """Advise only what this command offers. A LiteRT export loads the model whole, and refuses --state-memory."""
    if "state_memory" in flags and flags.get("to") != "litert":
        return "lower --state-memory, or use a device with more"
    if "context" in flags:
        return "lower --context, or use a smaller model"
    return "free some, or use a smaller model"
