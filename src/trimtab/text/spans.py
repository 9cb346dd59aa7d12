"""Finds where each answer stands in a rendered chat, by rendering parts of the chat and comparing."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from trimtab.text.template import ChatRefused, Message

# Both are Unicode noncharacters.
GUARD = "\ufdd0"
EDGE = "\ufdd1"
FEW_ANSWERS = 8  # are each found in the whole chat. That is quadratic, so more are found in excerpts

Span = tuple[int, int]  # start and stop, in characters


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return len(os.path.commonprefix([first, second]))  # type: ignore[list-item]  # noqa: RUF071 (not paths)


@dataclass(frozen=True)
class SpanFinder:
    render: Callable[[Sequence[Message], bool], str]  # takes turns, and whether they are a prompt
    control: re.Pattern[str]  # matches any control token

    def answers(self, turns: list[Message], text: str) -> list[Span]:
        """Return where each of the assistant's turns stands in `text`, the whole chat's rendering."""
        numbers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        if len(numbers) <= FEW_ANSWERS:
            return [self._span(turns, number, text) for number in numbers]
        questions = [number for number, turn in enumerate(turns) if turn["role"] == "user"] or [0]
        spans = [self._span(turns, numbers[0], text)]
        lead = turns[: numbers[0]]
        for previous, number, following in zip(numbers, numbers[1:], [*numbers[2:], len(turns)], strict=False):
            # Templates render a turn by whether a question follows it, so the excerpt keeps the last one.
            needs_end = questions[-1] > following and turns[following - 1]["role"] != "user"
            end = turns[questions[-1] - 1 : questions[-1] + 1] if needs_end else []
            excerpt = [*lead, *turns[previous:following], *end]
            found = self._next(excerpt, len(lead), len(lead) + number - previous, text, spans[-1][1])
            spans.append(found or self._span(turns, number, text))
        return spans

    def _next(self, excerpt: list[Message], previous: int, number: int, text: str, known: int) -> Span | None:
        """Place an answer by the one before it, which stops at `known` in the text, if the excerpt reads the same."""
        short = self._rendered(excerpt)
        _, anchor = self._span(excerpt, previous, short)
        start, stop = self._span(excerpt, number, short)
        if anchor <= start < stop and text.startswith(short[anchor:stop], known):
            return known + start - anchor, known + stop - anchor
        return None

    def _rendered(self, turns: Sequence[Message], as_prompt: bool = False) -> str:
        try:
            return self.render(turns, as_prompt) if turns else ""
        except ChatRefused:  # a template may refuse a part of a chat that it takes whole
            return ""

    def _span(self, turns: list[Message], number: int, text: str) -> Span:
        render = self._rendered

        def place(some: list[Message], which: int, content: str, as_prompt: bool = False) -> int:
            """Return where the rendering first changes when a turn has this content."""
            changed = [*some[:which], some[which] | {"content": content}, *some[which + 1 :]]
            return common_prefix_length(render(some, as_prompt), render(changed, as_prompt))

        before = turns[:number]
        content = turns[number]["content"]
        asked = render(before, as_prompt=True)
        answered = render(turns[: number + 1]).rstrip()
        if answered and text.startswith(answered) and (asked or not before):
            return common_prefix_length(asked, text), len(answered)
        # Reasoning templates render turns differently once others follow, so each end is found from a turn's text.
        if asked:
            longer = (before[-1]["content"] or "").rstrip() + GUARD
            start = place(turns, number - 1, longer)
            start += common_prefix_length(asked[place(before, number - 1, longer, as_prompt=True) :], text[start:])
        else:
            start = place(turns, number, GUARD)
        said = max(start, place(turns, number, content.rstrip() + GUARD)) if content else start
        # A template may end its last turn with a token of its own, which must not be taken for this one's.
        following = place(turns, number + 1, GUARD) if number + 1 < len(turns) else len(text)
        closers = list(self.control.finditer(text, said, following)) or list(self.control.finditer(text, said))
        usual = [found for found in closers if answered.endswith(found[0])]
        return start, (usual or closers)[0].end() if closers else len(text)


def marked_turns(turns: Sequence[Message], render: Callable[[list[Message]], str], text: str) -> dict[int, Span]:
    """Return the place in `text` of each turn's content that one rendering with marks around them all can show."""

    def marked(number: int, turn: Message) -> Message:
        core = turn["content"].strip()
        mark = f"{EDGE}{number}{EDGE}"
        return turn | {"content": turn["content"].replace(core, mark + core + mark, 1)} if core else turn

    pieces = re.split(
        rf"{EDGE}(\d+){EDGE}",
        render([marked(*turn_and_place) for turn_and_place in enumerate(turns)]).replace(GUARD, ""),
    )
    places = defaultdict(list)
    for number, place in zip(pieces[1::2], accumulate(map(len, pieces[::2])), strict=False):
        places[int(number)].append(place)
    is_alike = "".join(pieces[::2]) == text
    blank = {number: (0, 0) for number, turn in enumerate(turns) if not turn["content"].strip()}
    return blank | {number: (found[0], found[1]) for number, found in places.items() if is_alike and len(found) == 2}
