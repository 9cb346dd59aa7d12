"""Reads a checkpoint in Kev's own layout: `head.pt`, a tokenizer, and a LoRA for the base model that the head names."""

import pickle
from pathlib import Path
from typing import Any

import torch

from trimtab.decider.backbone import load_whole
from trimtab.decider.head import Head, choose_delimiters
from trimtab.decider.layout import KEV_TOKENS
from trimtab.errors import InputError, reason
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.skeleton import decoder_of
from trimtab.models.shards import read_headers
from trimtab.models.source import KEV_ADAPTER, KEV_HEAD, Source, find_model
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.text.tokenizer import Tokenizer


def load_kev(source: Source, tokenizer: Tokenizer, device: torch.device) -> tuple[Any, Head]:
    """Return the model in float32 with the LoRA merged in, and the head. A full fine-tune has no LoRA."""
    path = source.folder / KEV_HEAD
    saved = _read(path)
    if saved.get("option_isolation"):
        raise InputError(f"{source.name} isolates its options, which plain rows cannot do; use another release.")
    reject_lfs_pointer(source.folder / KEV_ADAPTER)
    has_adapter = (source.folder / KEV_ADAPTER).exists()
    if not (has_adapter or source.config) or not tokenizer.vocabulary.keys() >= set(KEV_TOKENS.values):
        raise InputError(f"{source.name} lacks {KEV_ADAPTER}, or Kev's own tokenizer; download all of its files.")
    try:
        tensors = {name: tensor.float().numpy() for name, tensor in saved["head"].items()}
        base = find_model(saved["base"], saved.get("base_revision")) if has_adapter else source
        checkpoint = Checkpoint(base)
        settings = choose_delimiters(tokenizer, checkpoint.config.vocab_size)
        settings = settings.model_validate(dict(settings, temperature=saved.get("temperature") or 1))
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not Kev's head ({reason(error)}); restore it.") from None
    head = Head.of(path, tensors, settings)
    model = load_whole(checkpoint, device)
    if has_adapter:
        _merge(model, source.folder)
    return model, head


def _read(path: Path) -> dict[str, Any]:
    reject_lfs_pointer(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (RuntimeError, EOFError, pickle.UnpicklingError, TypeError, ValueError, IndexError, KeyError):
        raise InputError(f"{path} is damaged, or holds more than tensors and plain data; restore it.") from None


def _merge(model: Any, folder: Path) -> None:
    import peft

    read_headers(folder / KEV_ADAPTER)  # which refuses a tail of zeros
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        config.base_model_name_or_path = None  # peft would warn that the base is in another folder
        adapted = peft.get_peft_model(decoder_of(model), config)
        loaded = adapted.load_adapter(str(folder), "default")
        unmatched = [*loaded.missing_keys, *loaded.unexpected_keys]
        if unmatched:  # peft would only warn
            raise ValueError(f"{unmatched[0]} has no match")
    except Exception as error:  # peft refuses an adapter in many ways
        raise InputError(f"The adapter in {folder} does not fit its base ({reason(error)}); restore it.") from None
    adapted.merge_and_unload().requires_grad_(False).eval()
