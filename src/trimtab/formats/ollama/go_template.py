"""Writes a chat template's layout as a template of Go's, for Ollama.

Ollama also reads the template's source. The first text under `if .ToolCalls` is what it takes to open a call, and the
texts around `.Thinking` are what it takes to enclose reasoning.
"""

import calendar
import json
import re
from collections.abc import Mapping

from trimtab.formats.ollama.layout import MARK, Irregular, Layout, Opening
from trimtab.text.reasoning import ThoughtFormat

UNSAFE = re.compile(
    r"""\{(?=\{|$)|"(?="")|[^\n\t -~\xa0-\U0010ffff]"""
)  # in a template, or inside a Modelfile's quotes
NO_THINKING = "(and $.IsThinkSet (not $.Think))"
# Go's JSON is compact, so these write it again, a byte at a time. `$outside` says that the byte is in no string.
EACH_BYTE = (
    "{{ $quoted := false }}{{ $escaped := false }}{{ range $at := len . }}{{ $byte := slice (slice $ $at) 0 1 }}"
    "{{ $outside := not $quoted }}{{ if $escaped }}{{ $escaped = false }}"
    r'{{ else if eq $byte "\\" }}{{ $escaped = true }}{{ else if eq $byte "\x22" }}{{ $quoted = not $quoted }}{{ end }}'
)
JSON_WRITERS = {
    "spaced": EACH_BYTE + '{{ $byte }}{{ if and $outside (eq $byte "," ":") }} {{ end }}{{ end }}',
    "indented": (
        r'{{ $line := "\n" }}{{ $opened := false }}'
        + EACH_BYTE
        + '{{ if and $outside (eq $byte "}" "]") }}{{ $line = slice $line 0 (len (slice $line 4)) }}'
        + "{{ if not $opened }}{{ $line }}{{ end }}{{ else if $opened }}{{ $line }}{{ end }}"
        + '{{ $byte }}{{ $opened = and $outside (eq $byte "{" "[") }}'
        + '{{ if $opened }}{{ $line = print $line "    " }}'
        + '{{ else if and $outside (eq $byte ",") }}{{ $line }}{{ else if and $outside (eq $byte ":") }} {{ end }}'
        + "{{ end }}"
    ),
}
# Ollama puts a tool's "required" before its "properties". Clients, and so the chats that models learn from, do not.
REQUIRED_LAST = (
    r'{{ $required := print "\x22required\x22:" (json $tool.Function.Parameters.Required) }}'
    r'{{ $properties := print "\x22properties\x22:" (json $tool.Function.Parameters.Properties) }}'
    '{{ $tail := print $required "," $properties $closing }}'
    "{{ $head := slice $text 0 (len (slice $text (len $tail))) }}"
    '{{ if eq $text (print $head $tail) }}{{ $text = print $head $properties "," $required $closing }}{{ end }}'
)


def go_template(layout: Layout, thoughts: ThoughtFormat | None) -> str:
    """`$last` holds the kind of the part that was written last."""
    turns = {
        'eq .Role "user"': _part(layout, "user"),
        'eq .Role "assistant"': _reasoning(thoughts) + _part(layout, "assistant") + _calls(layout),
    }
    if layout.takes_tools:
        turns['eq .Role "tool"'] = _part(layout, "result")
    styles = sorted(JSON_WRITERS.keys() & layout.json_styles.values())
    return "".join(
        [
            *('{{ define "' + style + '" }}' + JSON_WRITERS[style] + "{{ end }}" for style in styles),
            _opening(layout),
            '{{ $last := "" }}{{ range .Messages }}',
            _choice(turns),
            "{{ end }}",
            _ending(layout),
        ]
    )


def _opening(layout: Layout) -> str:
    def by_thinking(has_system: bool, has_tools: bool) -> str:
        off, on = (layout.openings[Opening(has_system, has_tools, thinks)] for thinks in (False, True))
        return _either(NO_THINKING, _filled(layout, off), _filled(layout, on))

    def by_system(has_tools: bool) -> str:
        return _either(".System", by_thinking(True, has_tools), by_thinking(False, has_tools))

    return _either(".Tools", by_system(True), by_system(False)) if layout.takes_tools else by_system(False)


def _filled(layout: Layout, opening: str) -> str:
    """Return an opening with actions for its marks. Its two tools become a loop over all."""
    listed = re.split("Zq(tool|function)qZ", opening)
    if len(listed) == 1:
        return _with_values(opening)
    before, kind, between, _, after = listed
    value, closing = ("$tool", "}}}") if kind == "tool" else ("$tool.Function", "}}")
    tool = "{{ $text := json " + value + ' }}{{ $closing := "' + closing + '" }}' + REQUIRED_LAST
    tool += _json(layout.json_styles[kind], "$text")
    loop = "{{ range $number, $tool := .Tools }}" + _choice({"$number": _with_values(between)}) + tool + "{{ end }}"
    return _with_values(before) + loop + _with_values(after)


def _with_values(text: str) -> str:
    values = {
        "system": "{{ $.System }}",
        "%Y": "{{ slice currentDate 0 4 }}",
        "%m": "{{ slice currentDate 5 7 }}",
        "%d": "{{ slice currentDate 8 10 }}",
    }
    for directive, names in (("%B", calendar.month_name), ("%b", calendar.month_abbr)):
        values[directive] = _choice(
            {f'eq (slice currentDate 5 7) "{month:02}"': names[month] for month in range(1, 13)}
        )
    pieces = MARK.split(text)
    if not values.keys() >= set(pieces[1::2]):
        raise Irregular
    return "".join(values[piece] if place % 2 else _literal(piece) for place, piece in enumerate(pieces))


def _part(layout: Layout, kind: str) -> str:
    gaps = {before: _literal(gap) for (before, after), gap in layout.gaps.items() if after == kind}
    return _by_last(gaps) + '{{ .Content }}{{ $last = "' + kind + '" }}'


def _reasoning(thoughts: ThoughtFormat | None) -> str:
    """This writes nothing, since earlier reasoning is left out of a prompt."""
    return _choice({"false": thoughts.opening + "{{ .Thinking }}" + thoughts.closing}) if thoughts else ""


def _calls(layout: Layout) -> str:
    if not layout.takes_tools:
        return ""
    gaps = layout.gaps
    opening = gaps["user", "name"].removeprefix(gaps["user", "assistant"])
    after_text = gaps.get(("assistant", "name"), opening).removesuffix(opening)
    if any(gaps.get((before, "name")) != gaps[before, "assistant"] + opening for before in ("user", "result")):
        raise Irregular
    calls = [
        _literal(opening),
        "{{ range $number, $call := .ToolCalls }}",
        _choice({"$number": _literal(gaps.get(("arguments", "name"), ""))}),
        "{{ $call.Function.Name }}",
        _literal(gaps["name", "arguments"]),
        _json(layout.json_styles["arguments"], "json $call.Function.Arguments"),
        '{{ end }}{{ $last = "arguments" }}',
    ]
    parting = "{{ $calls := .ToolCalls }}" + _choice({"and .Content $calls": _literal(after_text)})
    return parting + _choice({".ToolCalls": "".join(calls)})


def _ending(layout: Layout) -> str:
    def after(kind: str) -> str:
        return _either(NO_THINKING, _literal(layout.endings[kind, False]), _literal(layout.endings[kind, True]))

    return _by_last({kind: after(kind) for kind, _ in layout.endings})


def _json(style: str, compact: str) -> str:
    action = f'template "{style}" ({compact})' if style in JSON_WRITERS else compact
    return "{{ " + action + " }}"


def _by_last(texts: Mapping[str, str]) -> str:
    return _choice({f'eq $last "{kind}"': text for kind, text in texts.items()})


def _either(condition: str, if_true: str, if_false: str) -> str:
    if if_true == if_false:
        return if_true
    return "{{ if " + condition + " }}" + if_true + "{{ else }}" + if_false + "{{ end }}"


def _choice(branches: Mapping[str, str]) -> str:
    """Return the template that writes the first text whose condition holds."""
    tested = [condition + " }}" + text for condition, text in branches.items()]
    return "{{ if " + "{{ else if ".join(tested) + "{{ end }}" if tested else ""


def _literal(text: str) -> str:
    return UNSAFE.sub(lambda found: "{{ " + json.dumps(found[0]).replace('\\"', "\\x22") + " }}", text)
