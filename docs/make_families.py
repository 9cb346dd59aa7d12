"""Writes the table in reference/models.md from the table of families. `make docs` runs it."""

import re
from collections import defaultdict
from pathlib import Path

from trimtab.models.families import FAMILIES, Family

PAGE = Path(__file__).parent / "reference" / "models.md"
COLUMNS = (
    "`model_type`",
    "Prunes",
    "Repair",
    "GGUF",
    "Engine",
    "compressed-tensors",
    "MLX",
    "LiteRT",
    "Real weights run",
)
REAL_WEIGHTS = {  # by model type and GGUF architecture
    ("llama", "llama"): "SmolLM2",
    ("granitemoe", "granitemoe"): "granite-3.1-1b-a400m",
    ("granitemoehybrid", "granite"): "granite-4.0-350m",
    ("idefics3", "llama"): "SmolVLM-256M",
    ("gpt2", None): "GPT-2",
}


def cells(model_type: str, family: Family) -> tuple[str, ...]:
    gguf = family.gguf
    is_routed = family.softmax_gates or family.selection_bias or family.gates_inputs or "moe" in family.width_key
    return (
        ("experts, with `--pad-to`" if family.selection_bias else "experts") if is_routed else "dense",
        "local" if not family.adds_mlp else "with router" if family.softmax_gates else "yes",
        f"`{gguf.name}`" if gguf else "no",
        f"lacks {gguf.engine_lacks}" if gguf and gguf.engine_lacks else "yes" if gguf else "no",
        "no" if family.compressed_tensors_lacks else "yes",
        "yes" if family.mlx else "no",
        "no" if family.litert_norm_offset is None else "yes",
        REAL_WEIGHTS.get((model_type, gguf.name if gguf else None), "no"),
    )


def models_page() -> str:
    types = defaultdict(list)
    for model_type, row in sorted(FAMILIES.items()):
        for family in (row, *(variant for _, variant in reversed(row.variants))):
            types[cells(model_type, family)].append(f"`{model_type}`")
    rows = [COLUMNS, ["---"] * len(COLUMNS), *((", ".join(names), *own) for own, names in types.items())]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"\| `model_type` \|.*\n(\|.*\n)*", table, PAGE.read_text(encoding="utf-8"), count=1)


if __name__ == "__main__":
    PAGE.write_text(models_page(), encoding="utf-8")
