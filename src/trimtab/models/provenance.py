"""Where a shrunk, trained or exported model came from, as its `trimtab.json` or its GGUF keys say."""

from collections.abc import Set
from importlib.metadata import version
from typing import Any

from trimtab.errors import InputError
from trimtab.formats.gguf.header import Gguf
from trimtab.models.source import RECORD as RECORD
from trimtab.models.source import Source
from trimtab.system.manifests import check_version
from trimtab.system.private import signed

FORMAT_VERSION = 2  # in 1, the records' keys were not signed
GGUF_PREFIX = "trimtab."
FINGERPRINT_KEY = f"{GGUF_PREFIX}source_fingerprint"


def checkpoint_record(source: Source) -> dict[str, Any]:
    """Return the keys that every `trimtab.json` opens with."""
    return {"format_version": FORMAT_VERSION, "trimtab_version": version("trimtab"), "source": identified(source)}


def identified(source: Source) -> dict[str, Any]:
    return {"name": source.public_name, "revision": source.revision, "fingerprint": source.fingerprint}


def gguf_record(fingerprint: str, tokens: int, seen: Set[str]) -> dict[str, Any]:
    """Return the keys that a GGUF carries of its origin. `seen` includes what its checkpoint was shrunk on."""
    record = {
        "format_version": FORMAT_VERSION,
        "trimtab_version": version("trimtab"),
        "source_fingerprint": fingerprint,
        "calibration_tokens": tokens,
        "calibration_records": signed(seen),
    }
    return {GGUF_PREFIX + key: value for key, value in record.items()}


def seen_records(source: Source | Gguf) -> set[str]:
    """Return the keys of the records that a model was calibrated or trained on."""
    if isinstance(source, Gguf):
        path = source.path
        record = {key.removeprefix(GGUF_PREFIX): value for key, value in source.metadata.items()}
    else:
        path = source.folder / RECORD
        record = source.read_json(RECORD)
    found = record.get("format_version", FORMAT_VERSION)
    seen = record.get("calibration_records", [])
    if not isinstance(found, int) or not isinstance(seen, list):
        raise InputError(f"{path} is damaged; restore it, or make it again.")
    check_version(path, record, FORMAT_VERSION)
    return set(map(str, seen))
