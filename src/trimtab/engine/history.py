"""Fits a conversation into the context, by forgetting its oldest exchanges."""

from datetime import date

from trimtab.engine.model import Engine
from trimtab.system.terminal import note
from trimtab.text.chat import BaseTokenizer
from trimtab.text.template import Message

ANSWER_SHARE = 1 / 4  # of the context, which is kept free unless the answer's limit is lower
REFILL_SHARE = 3 / 4  # of the room. Trimming makes the KV cache useless, so it trims enough to last some turns


def trim(
    messages: list[Message], tokenizer: BaseTokenizer, engine: Engine, max_tokens: int | None, day: date
) -> tuple[list[Message], list[int]]:
    """Return the messages to keep, and their ids. Exchanges go whole; a system message and the last message stay."""
    room = engine.context - min(max_tokens or engine.context, int(engine.context * ANSWER_SHARE))
    kept = list(messages)
    first = int(messages[0]["role"] == "system")
    ids = tokenizer.encode_prompt(kept, None, day)
    limit = room if len(ids) <= room else room * REFILL_SHARE
    while len(ids) > limit and len(kept) > first + 1:
        del kept[first : first + 2]
        ids = tokenizer.encode_prompt(kept, None, day)
    engine.check_room(len(ids))
    dropped = (len(messages) - len(kept)) // 2
    if dropped:
        note(f"The context is full, so the {dropped} oldest of this chat's exchanges are forgotten.")
    return kept, ids
