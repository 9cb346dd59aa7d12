"""Fits a conversation into the context."""

from collections.abc import Sequence

from trimtab.text.gguf_tokenizer import GgufTokenizer
from trimtab.text.template import Message

ANSWER_SHARE = 1 / 4  # of the context, which is kept free unless the answer's limit is lower
REFILL_SHARE = 3 / 4  # of the room. Trimming makes the cache useless, so it trims enough to last some turns


def trim(
    messages: Sequence[Message], tokenizer: GgufTokenizer, context: int, max_tokens: int | None
) -> tuple[list[Message], list[int]]:
    """The messages to keep, and their ids. Old exchanges go whole; a system message and the last message stay."""
    room = context - min(max_tokens or context, int(context * ANSWER_SHARE))
    kept, first = list(messages), int(messages[0]["role"] == "system")
    ids = tokenizer.encode_prompt(kept)
    limit = room if len(ids) <= room else room * REFILL_SHARE
    while len(ids) > limit and len(kept) > first + 1:
        del kept[first : first + 2]
        ids = tokenizer.encode_prompt(kept)
    return kept, ids
