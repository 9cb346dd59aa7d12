"""A GGUF's settings: the keys under its architecture, and what its tensors' shapes say."""

from typing import Any

from trimtab.formats.gguf.header import Gguf
from trimtab.formats.gguf.names import split_name

# Keys that repeat the tensors' shapes, or that llama.cpp reads for other architectures only.
REDUNDANT = {
    *("vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("expert_count", "expert_shared_count", "leading_dense_block_count", "attention.q_lora_rank"),
    *("attention.value_length", "attention.value_length_swa", "rope.dimension_count_swa"),
    *("attention.recurrent_layers", "full_attention_interval", "rope.scaling.original_context_length"),
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"),
}
# Keys that change nothing when they are 1, or true. Any key changes nothing when it is 0.
NEUTRAL_AT_ONE = {"expert_group_count", "expert_group_used_count", "expert_weights_scale"}
SWITCHES = {"attention.causal", "rope.scaling.finetuned"}


class Settings:
    """It notes which keys were read, so that a model is never silently made without one."""

    def __init__(self, file: Gguf) -> None:
        self.file = file
        self.architecture = file.get("general.architecture", str)
        prefix = f"{self.architecture}."
        self._keys = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
        self._read = set(REDUNDANT)
        self.depth: int = self["block_count"] - self.get("nextn_predict_layers", 0)
        if not 0 < self.depth < len(file.tensors):
            raise file.damaged(f"it has {self.depth} layers")

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._keys.get(key, default)
        return float(f"{value:.7g}") if isinstance(value, float) else value  # as it was before float32 stored it

    def ignore(self, key: str) -> None:
        self._read.add(key)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise self.file.damaged(f"{self.architecture}.{key} is missing")
        return self.get(key)

    def each(self, key: str, default: Any = None) -> list[Any]:
        """Return a value for each layer."""
        value = self.get(key, default)
        return value[: self.depth] if isinstance(value, list) else [value] * self.depth

    def layers_with(self, name: str) -> list[bool]:
        return [f"blk.{index}.{name}" in self.file.tensors for index in range(self.depth)]

    def has(self, name: str) -> bool:
        return any(self.layers_with(name))

    def shapes(self, role: str) -> list[tuple[int, ...]]:
        """Return the shapes of the layers' weights in a role."""
        tensors = self.file.tensors.items()
        return [tensor.shape for name, tensor in tensors if split_name(name)[1:] == (role, "weight")]

    def width(self, *roles: str) -> int:
        """Return the inputs of the first matrix in one of these roles, or 0."""
        return next((shape[-1] for role in roles for shape in self.shapes(role)), 0)

    @property
    def experts(self) -> int:
        return next((shape[0] for shape in self.shapes("ffn_down_exps")), 0)

    @property
    def head_size(self) -> int:
        return int(
            self.get("attention.key_length") or self["embedding_length"] // max(self.each("attention.head_count"))
        )

    def unread(self) -> dict[str, Any]:
        """Return the keys that bear on the model, and that nothing has asked for."""
        unread = {key: value for key, value in self._keys.items() if key not in self._read}
        return {key: value for key, value in unread.items() if not _is_neutral(key, value)}


def _is_neutral(key: str, value: Any) -> bool:
    if key in SWITCHES:
        return bool(value)
    return not value or (key in NEUTRAL_AT_ONE and value == 1)
