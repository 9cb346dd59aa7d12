"""Reads and checks a GGUF's hyperparameters. Defaults and quirks are llama.cpp's, so that both agree."""

from trimtab.engine.core import lib
from trimtab.engine.keys import MOST_OF_ANY, Keys
from trimtab.engine.parts import Attention, Recurrence
from trimtab.engine.rope import DEFAULT_BASE, LONG_FACTORS, Rope, original_context, plain_rope, scaled_rope
from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf
from trimtab.models.families import ARCHITECTURES

# The values of `expert_gating_func`.
SOFTMAX = 1
SIGMOID = 2
KV_HEADS = "attention.head_count_kv"
PATTERN = "attention.sliding_window_pattern"


class Hparams:
    """A model's sizes and scales. The core's `Model` takes its numbers from the attributes of the same names."""

    def __init__(self, file: Gguf) -> None:
        keys = Keys(file)
        self.traits = traits = keys.traits
        self.rotates_halves = ARCHITECTURES[keys.name].rotates_halves
        self.norms_heads_apart = traits.norms_heads_apart
        if traits.gemma and (
            keys.raw("rope.global.freq_base") or any(n.startswith(("v.", "mm.")) for n in file.tensors)
        ):
            raise InputError(f"{file.path} is Gemma in Ollama's own layout; use a GGUF that was made for llama.cpp.")
        keys.refuse_if("attention.causal", not keys.flag("attention.causal", True))

        self.draft_layers = keys.count("nextn_predict_layers", 0, least=0)  # they follow the others, and are not run
        self.depth = keys.count("block_count") - self.draft_layers
        self.hidden = keys.count("embedding_length")
        keys.refuse_if("nextn_predict_layers", self.depth < 1)
        self.per_layer_size = keys.count("embedding_length_per_layer_input", 0, least=0)
        self.vocabulary = len(file.array("tokenizer.ggml.tokens", str))
        if not 0 < self.vocabulary <= MOST_OF_ANY:
            raise file.damaged(f"it has {self.vocabulary:,} tokens")

        self.trained_context = keys.count("context_length")
        # An engine with a longer context than this takes LongRoPE's other factors, at every position.
        self.short_context = original_context(keys) if LONG_FACTORS in file.tensors else self.trained_context
        self.temperature_scale = keys.scale("attention.temperature_scale", 0.0)
        self.temperature_length = original_context(keys) if self.temperature_scale else 0

        self.epsilon = keys.scale("attention.layer_norm_rms_epsilon")
        self.embedding_scale = self.hidden**0.5 if traits.gemma else keys.scale("embedding_scale", 1.0)
        self.residual_scale = keys.scale("residual_scale", 1.0)
        self.logit_scale = keys.scale("logit_scale", 1.0)
        self.logit_cap = keys.scale("final_logit_softcapping", 0.0)
        self._read_mlps(keys)
        self._read_mixers(keys)

    def _read_mlps(self, keys: Keys) -> None:
        self.experts = keys.count("expert_count", 0, least=0)
        self.active = keys.count("expert_used_count") if self.experts else 1
        keys.refuse_if("expert_used_count", self.active > max(self.experts, 1))
        self.neurons = keys.counts("feed_forward_length", self.depth, 0, least=0 if self.experts else 1)
        gating = keys.count("expert_gating_func", 0, least=0)
        keys.refuse_if("expert_gating_func", gating not in (0, SOFTMAX, SIGMOID))
        self.sigmoid = gating == SIGMOID if gating else self.traits.sigmoid
        self.renormalizes = keys.flag("expert_weights_norm", self.traits.renormalizes)
        self.routed_scale = keys.scale("expert_weights_scale", 1.0)
        if keys.count("expert_group_count", 0, least=0) > 1:
            raise InputError(f"{keys.file.path} has groups of experts, and the engine has none; llama.cpp runs it.")

    def _read_mixers(self, keys: Keys) -> None:
        """Read how each layer mixes tokens, and the rotations: of the global layers, and of any local ones."""
        traits = self.traits
        heads = keys.counts("attention.head_count", self.depth)
        kv_heads = keys.counts(KV_HEADS, self.depth, heads[0], least=0 if traits.recurrence == "SHORT_CONV" else 1)
        size = keys.count("attention.key_length", self.hidden // heads[0])
        sizes = size, keys.count("attention.key_length_swa", size)
        windows = _windows(keys, self.depth)
        rotated = keys.count("rope.dimension_count", size)
        self.ropes = _ropes(keys, sizes, rotated)[: 1 + any(windows)]
        recurrence, recurs = _recurrence(keys, self.hidden, kv_heads)
        first_sharing = self.depth - keys.count("attention.shared_kv_layers", 0, least=0)
        keys.refuse_if("attention.shared_kv_layers", first_sharing < min(2, self.depth))

        self.mixers: list[Attention | Recurrence] = []
        for index, local in enumerate(map(bool, windows)):
            if recurrence and recurs[index]:
                self.mixers.append(recurrence)
                continue
            keys.refuse_if(KV_HEADS, heads[index] % kv_heads[index])
            attention = Attention(
                heads=heads[index],
                kv_heads=kv_heads[index],
                head_size=sizes[local],
                window=windows[index],
                rope=lib.NO_ROPE if traits.nope_period and (index + 1) % traits.nope_period == 0 else int(local),
                # The last two layers with a cache of their own must be a local one and then a global one.
                source=index if index < first_sharing else first_sharing - 1 - local,
                scale=self._attention_scale(keys, heads[index], size),
                gated=traits.gates_attention,
                norms_values=traits.norms_values,
            )
            self.mixers.append(attention)
            source = self.mixers[attention.source]
            keys.refuse_if("attention.shared_kv_layers", attention._replace(heads=source.heads) != source)

    def _attention_scale(self, keys: Keys, heads: int, size: int) -> float:
        if self.traits.norms_values:
            return 1
        if self.traits.gemma:  # the 27B model has a scale of its own, and is known by its depth
            return (max(1, self.hidden // heads) if self.depth == 62 else size) ** -0.5
        return keys.scale("attention.scale", size**-0.5)


def _windows(keys: Keys, depth: int) -> list[int]:
    """Return the positions that each layer sees, or 0 for all."""
    if keys.traits.window_period is None:
        return [0] * depth
    local = keys.flags(PATTERN, depth)
    if local is None:
        period = keys.count(PATTERN, keys.traits.window_period, least=0)
        local = [period == 0 or index % period < period - 1 for index in range(depth)]
    return [keys.count("attention.sliding_window", 0, least=0) * flag for flag in local]


def _ropes(keys: Keys, sizes: tuple[int, int], rotated: int) -> list[Rope]:
    """Return the rotations of global and of local layers, whose heads have these sizes."""
    for suffix, size in zip(("", "_swa"), sizes, strict=True):
        length = f"attention.value_length{suffix}"
        count = f"rope.dimension_count{suffix}"
        keys.refuse_if(length, keys.count(length, size) != size)
        keys.refuse_if(count, keys.count(count, rotated) % 2 or keys.count(count, rotated) > size)
    base = keys.scale("rope.freq_base", DEFAULT_BASE)
    if keys.traits.gemma:
        local = plain_rope(
            keys.count("rope.dimension_count_swa", rotated), keys.scale("rope.freq_base_swa", DEFAULT_BASE)
        )
    elif keys.traits.scales_local_rope:
        local = scaled_rope(keys, rotated, keys.scale("rope.freq_base_swa", base))
    else:
        local = plain_rope(rotated, base)
    return [scaled_rope(keys, rotated, base), local]


def _recurrence(keys: Keys, hidden: int, kv_heads: list[int]) -> tuple[Recurrence | None, list[bool]]:
    """Return the recurrent layers' sizes, and which layers they are."""
    if keys.traits.recurrence == "SHORT_CONV":
        return Recurrence(hidden, keys.count("shortconv.l_cache")), [count == 0 for count in kv_heads]
    if keys.traits.recurrence is None:
        return None, []
    heads = keys.count("ssm.time_step_rank")
    key_heads = keys.count("ssm.group_count")
    size = keys.count("ssm.state_size")
    keys.refuse_if("ssm.inner_size", keys.count("ssm.inner_size") != heads * size)
    keys.refuse_if("ssm.group_count", heads % key_heads)
    recurs = keys.flags("attention.recurrent_layers", len(kv_heads))
    if recurs is None:
        period = keys.count("full_attention_interval", 4)
        recurs = [(index + 1) % period != 0 for index in range(len(kv_heads))]
    channels = (2 * key_heads + heads) * size
    grouped = keys.traits.groups_value_heads
    return Recurrence(channels, keys.count("ssm.conv_kernel"), heads, key_heads, size, grouped), recurs
