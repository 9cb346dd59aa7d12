"""What every model card needs: front matter with the original's licence, and users' text that stays text."""

import re
from typing import Any

import yaml

from trimtab.models.source import Source
from trimtab.system.terminal import printable

LICENCE_KEYS = ("license", "license_name", "license_link")
INHERITED = (*LICENCE_KEYS, "language")
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*$", re.DOTALL | re.MULTILINE)
MARKUP = re.compile(
    r"""[\\`*\[\]<>&#|~$]
    | (?<![^\W_])_ | _(?![^\W_])  # inside a word it is no emphasis
    | @ | :(?=\S) | (?<=www)\.  # bare links and emoji
    | ^[-+=]  # lists and rules""",
    re.VERBOSE | re.IGNORECASE,
)
PLAIN_YAML = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z](?:[a-z0-9./:-]*[a-z0-9])?", re.IGNORECASE)


def markdown_text(text: str) -> str:
    """Return one line of Markdown that reads as `text`. Whatever a card takes from a user goes through here."""
    line = printable(text).replace("\n", "\\n").replace("\t", "\\t").strip()
    return re.sub(r"^\d+(?=[.)]( |$))", r"\g<0>\\", MARKUP.sub(r"\\\g<0>", line))  # and numbered lists


def markdown_code(lines: list[str]) -> str:
    """Return an indented block, which nothing inside it can end."""
    return "\n".join("    " + printable(line).replace("\n", "\\n") for line in lines)


def card_metadata(source: Source, library: str, task: str, tag: str) -> str:
    """Return a card's front matter, between its two lines of dashes."""
    base = {"base_model": source.name} if source.revision else {}
    if base and library == "gguf":
        base["base_model_relation"] = "quantized"
    own = {"library_name": library, "pipeline_tag": task, "tags": [tag, "trimtab"]}
    lines = []
    for key, value in (base | _inherited_metadata(source) | own).items():
        if isinstance(value, str):
            lines.append(f"{key}: {_yaml_text(value)}")
        else:
            lines += [f"{key}:", *(f"- {_yaml_text(item)}" for item in value)]
    return "\n".join(["---", *lines, "---"])


def gguf_origin(source: Source) -> dict[str, Any]:
    """Return the same as GGUF's own keys."""
    card = _inherited_metadata(source)
    owner, _, name = source.public_name.rpartition("/")
    licence = {key.replace("_", "."): value for key, value in card.items() if key in LICENCE_KEYS}
    keys = {key: printable(value if isinstance(value, str) else ", ".join(value)) for key, value in licence.items()}
    base = {"name": name, "organization": owner, "version": source.revision}
    keys |= {f"base_model.0.{key}": value for key, value in base.items() if value}
    return {f"general.{key}": value for key, value in keys.items()} | {"general.base_model.count": 1}


def _yaml_text(text: str) -> str:
    """Return a scalar that every version of YAML reads as `text`, and that is no markup if it is shown as Markdown."""
    if PLAIN_YAML.fullmatch(text):
        return text
    return '"' + re.sub(r"[^\w ,./:-]|(?<![^\W_])_", _yaml_escape, text) + '"'


def _yaml_escape(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 128 else f"\\U{code:08x}"


def _inherited_metadata(source: Source) -> dict[str, str | list[str]]:
    """Return the fields that are text or lists of it. None is typed, so Norwegian's `no` does not become false."""
    try:
        found = FRONT_MATTER.match((source.folder / "README.md").read_text(encoding="utf-8-sig", errors="replace"))
        card = dict(yaml.load(found[1], yaml.BaseLoader)) if found else {}
    except Exception:  # a missing or malformed card is no reason to lose the model
        return {}
    return {key: card[key] for key in INHERITED if _is_text(card.get(key))}


def _is_text(value: object) -> bool:
    items = value if value and isinstance(value, list) else [value]
    return all(isinstance(item, str) and item not in ("", "~", "null") for item in items)
