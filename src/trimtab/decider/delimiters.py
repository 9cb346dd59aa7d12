"""Chooses the five tokens that delimit a row."""

from trimtab.decider.head import Settings
from trimtab.decider.layout import KEV_PAD, KEV_TOKENS, Delimiters
from trimtab.text.tokenizer import Tokenizer

# What each spare token's embedding starts as.
LIKENESSES = Delimiters[str](state="#", question="?", option_start="(", option_end=")", decide=":")


def choose_delimiters(tokenizer: Tokenizer, size: int) -> Settings:
    """Kev's, if the model has them. Or else its spare special tokens, and when those run out its rarest."""
    vocabulary = {text: number for text, number in tokenizer.vocabulary.items() if number < size}
    tokens = KEV_TOKENS.values
    if not vocabulary.keys() >= set(tokens):
        busy, template = set(tokenizer.named.values()), tokenizer.chat_template or ""
        spare = [text for text in vocabulary if text not in busy and text not in template]
        spare.sort(key=lambda text: (text not in tokenizer.specials, -vocabulary[text]))
        tokens = [text for text in spare if vocabulary[text] not in tokenizer.stop_ids][: len(tokens)]
    ids = dict(zip(Delimiters.model_fields, map(vocabulary.__getitem__, tokens), strict=True))
    return Settings(
        temperature=1,
        delimiter_tokens=Delimiters[str](**{role: tokenizer.decode([number]) for role, number in ids.items()}),
        delimiter_token_ids=Delimiters[int](**ids),
        pad_token_id=vocabulary.get(KEV_PAD, min(tokenizer.stop_ids, default=0)),
    )
