"""Writes the Modelfile from which `ollama create` takes a GGUF."""

import re
from contextlib import suppress
from typing import NamedTuple

from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf
from trimtab.formats.ollama.go_template import go_template
from trimtab.formats.ollama.layout import Irregular, find_layout
from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.reasoning import THOUGHT_FORMATS

RUNS_JINJA = "0.30"  # the first Ollama that runs a file's own template, and that is built on a current llama.cpp
PLAIN_STOP = re.compile(r"[^\s\"]+")


class Renderer(NamedTuple):
    """Ollama's own code for a family whose tool calls are no JSON. Only those that write the same prompts are here."""

    name: str
    parser: str
    architectures: tuple[str, ...]
    sign: str  # a text of the family's chat template


RENDERERS = (
    Renderer("qwen3.5", "qwen3.5", ("qwen35", "qwen35moe"), "<function="),
    Renderer("gemma4-large", "gemma4", ("gemma4",), r"<|channel>thought\n<channel|>"),
    Renderer("gemma4", "gemma4", ("gemma4",), "<|tool_call>"),
    Renderer("glm-4.7", "glm-4.7", ("deepseek2",), "<arg_key>"),
)


class Modelfile(NamedTuple):
    text: str
    needs: str | None  # what version 0.24 lacks for this model, if anything


def modelfile(file: Gguf, projector: str | None, context: int | None) -> Modelfile:
    """`projector` is the name of an mmproj beside the file."""
    tokenizer = GgufTokenizer(file)
    chat_lines = _chat_lines(file, tokenizer)
    lack = _lack(file, bool(projector), bool(chat_lines or not tokenizer.chat_template))
    needs = lack and f"Ollama {RUNS_JINJA} or later is needed for {lack}."

    lines = [f"# {needs}"] if needs else []
    lines += [f"FROM {_path(name)}" for name in (file.path.name, projector) if name]
    stops = (tokenizer.tokens[number] for number in sorted(tokenizer.stop_ids))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if PLAIN_STOP.fullmatch(stop)]
    sampling = tokenizer.generation_defaults.model_dump(exclude={"suppress_tokens"}, exclude_none=True)
    sampling["repeat_penalty"] = sampling.pop("repetition_penalty", 1)  # Ollama's own 1.1 is not what the gate measured
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
    if context:
        lines.append(f"PARAMETER num_ctx {context}")
    return Modelfile("\n".join([*lines, *chat_lines, ""]), needs)


def _chat_lines(file: Gguf, tokenizer: GgufTokenizer) -> list[str]:
    source = tokenizer.chat_template
    if not source:
        return []
    with suppress(Irregular, InputError):
        name = tokenizer.thought_format()
        thoughts = THOUGHT_FORMATS[name] if name and THOUGHT_FORMATS[name].closing in source else None
        return [f'TEMPLATE """{go_template(find_layout(tokenizer), thoughts)}"""']
    architecture = file.get("general.architecture", str)
    for renderer in RENDERERS:
        if architecture in renderer.architectures and renderer.sign in source:
            return [f"RENDERER {renderer.name}", f"PARSER {renderer.parser}"]
    return []


def _lack(file: Gguf, sees: bool, can_chat: bool) -> str | None:
    architecture = file.get("general.architecture", str)
    if not can_chat:
        return "this model's chat template"
    if architecture == "deepseek4":
        return "this architecture"
    if f"{architecture}.nextn_predict_layers" in file.metadata and architecture != "glm4moe":
        return "this model's draft head"
    if sees and architecture in ("qwen35", "qwen35moe", "gemma4"):
        return "this model's vision tower"
    return None


def _path(name: str) -> str:
    return f'"./{name}"' if re.search(r"\s", name) else f"./{name}"
