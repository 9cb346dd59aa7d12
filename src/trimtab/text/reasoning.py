"""Takes a model's reasoning out of its answer."""

import re
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ThoughtFormatName = Literal["think", "thinking", "mistral", "gemma4", "harmony", "granite"]

FINAL = "<|channel|>final<|message|>"
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
RESPONSE = "<response>", "</response>"  # Granite 3.3 puts these around what follows the reasoning


class ThoughtFormat(NamedTuple):
    opening: str
    closing: str
    tokens: tuple[str, ...]  # the parts of its markers that a vocabulary may have as control tokens
    then: str = ""  # what opens the answer after the reasoning


# Receipts name these, so what a name reads must not change once it is released.
THOUGHT_FORMATS: dict[ThoughtFormatName, ThoughtFormat] = {
    "harmony": ThoughtFormat("<|channel|>analysis<|message|>", "<|end|>", HARMONY_TOKENS, f"<|start|>assistant{FINAL}"),
    "gemma4": ThoughtFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>")),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]")),
    # DeepSeek R1, Qwen3 and 3.5, SmolLM3, Phi-4, GLM, LFM2.5 and Granite 3.3.
    "think": ThoughtFormat("<think>", "</think>", ("<think>", "</think>")),
    "thinking": ThoughtFormat("<thinking>", "</thinking>", ("<thinking>", "</thinking>")),
    "granite": ThoughtFormat("Here is my thought process:", "Here is my response:", ()),  # Granite 3.2
}


class Thought(NamedTuple):
    reasoning: str
    answer: str
    written: str = ""  # all that came before the answer, with its tags


def effort_variables(effort: Effort | None) -> dict[str, Any]:
    """Return the variables by which templates switch reasoning on or off, and set its effort."""
    if effort is None:
        return {}
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
    return switches if effort == "none" else switches | {"reasoning_effort": effort}


def nearest_first(effort: Effort) -> list[Effort]:
    """Return the efforts that may stand in for one, itself first. Of two that are as near, the higher comes first."""
    levels = get_args(Effort)
    others = (level for level in reversed(levels) if level not in (effort, "none"))
    return [effort, *sorted(others, key=lambda level: abs(levels.index(level) - levels.index(effort)))]


def settled(text: str, markers: Collection[str]) -> str:
    """Return an unfinished text without an end that could grow into one of the markers."""
    tails = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    doubtful = (at for at in tails if any(marker.startswith(text[at:]) for marker in markers))
    return text[: next(doubtful, len(text))]


def split_thought(text: str, name: ThoughtFormatName, is_open: bool, is_whole: bool) -> Thought:
    """Split off the reasoning that starts a text, or that the prompt opened. Each part only grows as the text does."""
    if name == "harmony":
        return _split_channels(THOUGHT_FORMATS[name].opening * is_open + text, is_whole)
    opening, closing = THOUGHT_FORMATS[name][:2]
    head = text.lstrip()
    if not is_whole and opening.startswith(head):
        return Thought("", "")
    if not (is_open or head.startswith(opening)):
        return Thought("", text)
    reasoning, closed, answer = head.removeprefix(opening).partition(closing)
    if not closed:
        return Thought((reasoning if is_whole else settled(reasoning, [closing])).strip(), "", text)
    answer = answer.lstrip()
    return Thought(reasoning.strip(), _unwrapped(answer, is_whole), text[: len(text) - len(answer)])


def _unwrapped(answer: str, is_whole: bool) -> str:
    opening, closing = RESPONSE
    if not answer.startswith(opening):
        return "" if opening.startswith(answer) and not is_whole else answer
    answer = answer.removeprefix(opening).strip()
    return (answer.removesuffix(closing) if is_whole else settled(answer, [closing])).rstrip()


def _split_channels(text: str, is_whole: bool) -> Thought:
    """Sort gpt-oss's messages by their headers. One that is addressed to a tool stays whole, for the call's parser."""
    text = text if is_whole else settled(text, HARMONY_TOKENS)
    headers = ("<|channel|>", "to=")
    if not text.lstrip().startswith(headers):
        return Thought("", "" if not is_whole and "to=".startswith(text.lstrip()) else text)
    thoughts = list[str]()
    answers = list[str]()
    early = 0  # `early` thoughts come before any answer
    for message in text.split("<|end|>"):
        message = re.sub(r"\A\s*(<\|start\|>\s*assistant)?\s*", "", message)
        header, has_body, body = message.partition("<|message|>")
        if has_body and "to=" not in header:
            (thoughts if "<|channel|>analysis" in header else answers).append(body)
        elif has_body or (is_whole and not message.startswith(("<|start|>", *headers))):
            answers.append(message)
        early = early if answers else len(thoughts)
    reasoning = "\n".join(filter(None, thoughts))
    answer = "\n".join(filter(None, answers))
    leading = "\n".join(filter(None, thoughts[:early]))
    return Thought(reasoning.strip(), answer, leading and f"<think>{leading}" + ("</think>" if answers else ""))


def without_reasoning(answer: str, prompt: str = "") -> str:
    """Return what follows all reasoning, which the rendered `prompt` may have opened, or "" if it never ends."""
    for opening, closing, _, then in THOUGHT_FORMATS.values():
        closing = FINAL if then else closing
        if closing in answer:
            answer = answer.rpartition(closing)[2]
        elif prompt.rstrip().endswith(opening):
            return ""
        answer = answer.partition(opening)[0]
    return answer.strip().removeprefix(RESPONSE[0]).removesuffix(RESPONSE[1]).strip()
