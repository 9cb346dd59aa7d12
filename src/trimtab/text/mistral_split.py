"""Mistral Small 3.1 and its fine-tunes ship Llama 3's split by mistake, and were trained with Tekken's."""

from typing import Any

from trimtab.models.source import Source
from trimtab.text.splitting import LLAMA3, RULES


def mended_description(source: Source) -> dict[str, Any] | None:
    """Return the model's `tokenizer.json` with the right split, if it has that mistake."""
    if source.config.get("model_type") not in ("mistral", "mistral3", "ministral3"):
        return None
    description = source.read_json("tokenizer.json")
    match description:
        case {"added_tokens": list(added), "pre_tokenizer": {"pretokenizers": [{"pattern": pattern} as split, *rest]}}:
            is_tekken = any(token.get("content") == "[INST]" for token in added)
            if is_tekken and pattern == {"Regex": LLAMA3}:
                mended = split | {"pattern": {"Regex": RULES["tekken"].patterns[0]}}
                return description | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [mended, *rest]}}
    return None
