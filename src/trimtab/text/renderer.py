"""The program that runs chat templates, as transformers does. `sandbox.py` starts it, and talks to it in pickles.

A template is a stranger's program. Jinja's sandbox keeps it from files, but not from taking any time and memory, even
while it is compiled. So it runs here, under limits. This imports nothing of trimtab, so that it starts quickly.
"""

import functools
import json
import pickle
import resource
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_BYTES = 512 << 20


class GenerationTag(Extension):
    """Some templates wrap the assistant's turns in `{% generation %}`, which changes no text."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = refuse
    return environment.from_string(source)


def answer(source: str, variables: dict[str, Any] | None, most_characters: int) -> tuple[str, str]:
    """Return how it went, and the text or the complaint. With no variables, the template is only compiled."""
    try:
        template = compiled(source)
        text = "" if variables is None else template.render(variables)
    except MemoryError:
        return "overrun", "takes too much memory"
    except Exception as error:  # a template can call any method of its strings and lists
        return "error", (str(error) or type(error).__name__)[:1000]
    if len(text) > most_characters:
        return "overrun", f"writes over {most_characters:,} characters"
    return "text", text


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the system has a lower limit, or takes none
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    while True:  # until an EOFError
        seconds, most_characters, job = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        source, variables = pickle.loads(job)
        pickle.dump(answer(source, variables, most_characters), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
