"""Lets a model think before its grammar binds, and closes reasoning that has spent its budget."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from trimtab.engine.grammar import Constraint
from trimtab.text.chat import BaseTokenizer, any_of
from trimtab.text.chat_format import ChatFormat


class ThinkingConstraint:
    def __init__(self, format: ChatFormat, grammar: Constraint | None, vocabulary: BaseTokenizer, size: int) -> None:
        """Follow one answer of a model with `size` logits. The grammar is for what comes after the reasoning."""
        self._markers = format.thought_format
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._size = size
        self._place = format.prompt_ends
        self._budget = format.reasoning_budget
        self._spell = format.speller(vocabulary)
        self._tail = ""  # the latest text, in which a marker may be forming
        self._opening = self._encode(self._markers.opening)
        self._forced = deque[int]()
        if grammar and not format.thoughts:
            self._place = "after"
        self._close_if_spent()

    def allowed(self) -> NDArray[np.bool_]:
        if self._forced:
            return np.arange(self._size) == self._forced[0]
        if self._grammar and self._place != "inside":
            allowed = self._grammar.allowed().copy()
            allowed[self._opening[0]] |= self._place == "before"
            return allowed
        allowed = np.ones(self._size, np.bool_)
        if self._grammar:  # an answer that ended here would have nothing that fits the schema
            allowed[[token for token in self._vocabulary.stop_ids if token < self._size]] = False
        return allowed

    def advance(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        elif self._place == "inside":
            self._think(token)
        elif not self._grammar:
            self._watch_for_opening(token)
        elif self._place == "before" and token == self._opening[0] and not self._grammar.allowed()[token]:
            self._forced = deque(self._opening[1:])
            self._place = "inside"
        else:
            self._place = "after"
            self._grammar.advance(token)
        self._close_if_spent()

    def _watch_for_opening(self, token: int) -> None:
        if self._place == "before":
            self._tail = (self._tail + self._spell(token).decode(errors="replace")).lstrip()
            if self._tail.startswith(self._markers.opening):
                self._place = "inside"
            elif not self._markers.opening.startswith(self._tail):
                self._place = "after"

    def _think(self, token: int) -> None:
        closing = self._markers.closing
        then = self._markers.then
        self._tail = self._tail[-len(closing) :] + self._spell(token).decode(errors="replace")
        self._budget = self._budget and self._budget - 1
        if closing in self._tail:
            self._close(then if self._grammar else "")
        elif self._grammar and self._tail.endswith(closing[:-1]):  # a longer token could start the answer unchecked
            self._close(closing[-1] + then)

    def _close_if_spent(self) -> None:
        if self._place == "inside" and self._budget == 0:
            self._close(self._markers.closing + self._markers.then)

    def _close(self, text: str) -> None:
        self._place = "after"
        self._forced += self._encode(text)

    def _encode(self, text: str) -> list[int]:
        """Return the ids of markers, which are single tokens where the vocabulary has them."""
        ids = self._vocabulary.ids
        encode = self._vocabulary.encode_answer
        whole = [token for token in self._markers.tokens if token in ids]
        pieces = filter(None, any_of(whole).split(text))
        return [token for piece in pieces for token in ([ids[piece]] if piece in whole else encode(piece))]
