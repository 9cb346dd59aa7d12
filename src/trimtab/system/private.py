"""What is the user's alone: folders that nobody else can read, and the secret that signs records' hashes.

A model lists the records that it was calibrated on, so that its gates can leave them out. A plain hash would let
its holder confirm a guessed record, so each is stored as `SIGNER:HMAC`, under a secret that never leaves the user.
"""

import hmac
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from trimtab.errors import InputError
from trimtab.system.partials import scratch_folder
from trimtab.system.paths import expanded

FOLDER_MODE = 0o700
FILE_MODE = 0o600


def make_private_folder(folder: Path) -> None:
    """Make a folder that only its owner can enter, or close one that is open."""
    folder.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
    with suppress(OSError):  # some disks have no permissions
        folder.chmod(FOLDER_MODE)


def secret_path() -> Path:
    """Return where the secret is. That is outside the cache, because it cannot be computed again."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return expanded(os.environ.get("TRIMTAB_SECRET") or state / "trimtab" / "secret").absolute()


def signed(keys: Iterable[str]) -> list[str]:
    """Return records' keys as a model stores them. Those that are signed already stay as they are."""
    stored = set()
    for key in keys:
        stored.add(key if ":" in key else _sign(_secret(secret_path()), key))
    return sorted(stored)


class SeenRecords:
    """The keys that models list: signed ones, and the plain ones of format 1 or of a run that is under way."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = set(keys)
        signers = {key.partition(":")[0] for key in self._keys if ":" in key}
        path = secret_path()
        self._secret = _secret(path) if signers and path.exists() else None
        if self._secret:
            signers.discard(_signer(self._secret))
        self.has_unreadable = bool(signers)  # some were signed with another secret

    def __contains__(self, key: object) -> bool:
        if key in self._keys:
            return True
        return self._secret is not None and _sign(self._secret, str(key)) in self._keys


def _sign(secret: bytes, key: str) -> str:
    return f"{_signer(secret)}:{hmac.digest(secret, key.encode(), 'sha256').hex()[:12]}"


@cache
def _signer(secret: bytes) -> str:
    return hmac.digest(secret, b"signer", "sha256").hex()[:6]


@cache
def _secret(path: Path) -> bytes:
    """Read the secret, after making it if there is none."""
    try:
        if not path.exists():
            _write_secret(path)
        secret = path.read_bytes().strip()
    except OSError as error:
        cure = "set TRIMTAB_SECRET to a file that you can write"
        raise InputError(f"The secret {path} cannot be read or made ({error.strerror}); {cure}.") from None
    if not secret:
        raise InputError(f"The secret {path} is empty; restore it, or remove it to get a new one.")
    return secret


def _write_secret(path: Path) -> None:
    with scratch_folder(path) as folder:
        staged = folder / "secret"
        staged.write_text(secrets.token_hex(32) + "\n")
        staged.chmod(FILE_MODE)
        with suppress(FileExistsError):  # another run made one meanwhile, and a link never replaces it
            path.hardlink_to(staged)
