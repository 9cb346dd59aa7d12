"""The front matter of a model card, with the licence of the model that it was made from."""

from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from trimtab.models.source import Source

INHERITED = ("license", "license_name", "license_link", "language")


def card_metadata(source: Source, library: str, task: str, tag: str) -> str:
    metadata = ModelCardData(
        base_model=source.name if source.revision else None,
        library_name=library,
        pipeline_tag=task,
        tags=[tag, "trimtab"],
        **_inherited_metadata(source),
    )
    return f"---\n{metadata.to_yaml()}\n---"


def gguf_origin(source: Source) -> dict[str, Any]:
    """Return the same as GGUF's own keys."""
    card, (owner, _, name) = _inherited_metadata(source), source.public_name.rpartition("/")
    keys = {key.replace("_", "."): str(card[key]) for key in INHERITED[:3] if card.get(key)}
    base = {"name": name, "organization": owner, "version": source.revision}
    keys |= {f"base_model.0.{key}": value for key, value in base.items() if value}
    return {f"general.{key}": value for key, value in keys.items()} | {"general.base_model.count": 1}


def _inherited_metadata(source: Source) -> dict[str, Any]:
    path = source.folder / "README.md"
    try:
        text = path.read_text(encoding="utf-8")
        metadata = ModelCard(text, ignore_metadata_errors=True).data.to_dict() if text.startswith("---") else {}
    except Exception:  # a missing or malformed card is no reason to lose the model
        return {}
    return {key: metadata[key] for key in INHERITED if key in metadata}
