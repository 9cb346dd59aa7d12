"""Opens a model to run it: a GGUF as it is, and a checkpoint through a cached export."""

from trimtab.engine.codebooks import INTERLEAVED
from trimtab.engine.decoding import Decoder
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy import LossyFlags
from trimtab.engine.lossy_config import KVType, LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.speculative import Drafter, DraftModel, PromptLookup
from trimtab.engine.tuned import read_tuning
from trimtab.errors import InputError
from trimtab.formats.gguf.types import DEFAULT_QUANT, Quant
from trimtab.models.gguf_source import find_gguf, is_gguf
from trimtab.system.terminal import note
from trimtab.text.gguf_tokenizer import GgufTokenizer

LEAST_SHARED = 0.99  # of the tokens. Sizes of one family differ in their spare ones


def open_gguf(name: str, quant: Quant | None = None) -> GgufModel:
    """Read the header of a GGUF, or of a checkpoint's export to `quant`, which is made if it is not cached."""
    if not is_gguf(name):
        from trimtab.engine.exports import cached_export, export_in_subprocess  # these would slow a GGUF's start
        from trimtab.models.source import find_model

        return GgufModel(cached_export(find_model(name), quant or DEFAULT_QUANT, export_in_subprocess))
    if quant:
        raise InputError("--quant is for a checkpoint, and a GGUF runs as it is stored; leave --quant out.")
    return GgufModel(find_gguf(name, check=GgufModel))


def load_decoder(
    model: GgufModel,
    threads: int | None,
    context: int | None,
    flags: LossyFlags,
    exact: bool,
    draft: str,
    draft_quant: Quant | None,
    kv_cache: KVType = "f16",
    maps: bool = False,
) -> tuple[Decoder, GgufTokenizer]:
    """Load the weights. Unless `exact`, the file's tuning applies. `draft` is lookup, off or a smaller model."""
    tokenizer = GgufTokenizer(model.file)
    tuning = None if exact else read_tuning(model)
    stored = tuning.setting if tuning else LossyConfig()
    config = flags.applied_to(stored, model)
    if flags.max_skip_rate and not (flags.skip_layers or stored.skip_layers):
        note("No layers are skipped, so --max-skip-rate has nothing to cap; --skip-layers turns that on.")
    smaller = None if draft in ("lookup", "off") else _open_draft(draft, draft_quant, tokenizer)
    engine = Engine(
        model, threads, context, shortlists=config.shortlist > 0, sparse=config.is_sparse, kv_cache=kv_cache, maps=maps
    )
    lossy = None
    if config != LossyConfig():
        from trimtab.engine.tuning.thresholds import calibrated

        loss = f"KL {tuning.kl:.3f} when it was tuned" if tuning and config == stored else "its loss was not measured"
        note(f"Decoding with {config.describe()} ({loss}).")
        types = sorted(INTERLEAVED & model.types)
        if config.is_sparse and types:
            note(f"Weights in {', '.join(types)} cannot be skipped, so their matrices are multiplied exactly.")
        lossy = calibrated(config, tuning, engine, tokenizer, engine.context)
    drafter = Drafter(PromptLookup()) if draft == "lookup" else None
    if smaller:
        context = min(engine.context, smaller.hparams.trained_context)
        drafter = Drafter(DraftModel(Engine(smaller, threads, context, maps=maps), model.hparams.vocabulary))
    return Decoder(engine, lossy, drafter), tokenizer


def _open_draft(name: str, quant: Quant | None, tokenizer: GgufTokenizer) -> GgufModel:
    try:
        model = open_gguf(name, None if is_gguf(name) else quant)
    except InputError as error:
        raise InputError(f"--draft takes lookup, off or a model: {error}") from None
    pairs = zip(model.file.array("tokenizer.ggml.tokens", str), tokenizer.tokens, strict=False)
    if sum(token == other for token, other in pairs) < LEAST_SHARED * len(tokenizer.tokens):
        raise InputError(f"--draft {name} has another vocabulary; name a model of the same family, or lookup.")
    return model
