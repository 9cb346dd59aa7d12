"""Talks to the hub through its own client. What is on disk is used, and a failure says which kind it is.

The hub's client takes a fifth of a second to import, which a local model should not pay, so functions import it.
"""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from trimtab.errors import InputError, reason
from trimtab.system.paths import expanded
from trimtab.system.terminal import note

NAME = re.compile(r"(\w[^/:@]*(?:/[^/:@]+)?)(?::([^@]+))?(?:@([^/].*))?")
RETRIES = 3  # of a listing, unless a copy is on disk
TIMEOUT = 30  # seconds
BUSY = (408, 429)  # the statuses under 500 that may pass
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class HubName(NamedTuple):
    """OWNER/REPOSITORY[:TAG][@REVISION], where a tag chooses a GGUF."""

    repository: str
    tag: str | None
    revision: str | None


def hub_name(name: str) -> HubName | None:
    """Split a model's name, or return None if it is a path. A path that exists always wins."""
    found = NAME.fullmatch(name)
    if not found or ".." in name or expanded(name).exists() or (found[1] == name and name.lower().endswith(".gguf")):
        return None
    return HubName(found[1], found[2], found[3])


@dataclass(frozen=True)
class Repository:
    """One commit of a model on the hub."""

    name: str
    commit: str
    files: list[str]
    failure: InputError | None = None  # why the hub gave no listing, in which case `files` are those on disk

    @property
    def folder(self) -> Path:
        return _snapshots(self.name) / self.commit

    def absent(self, patterns: Collection[str]) -> list[str]:
        """Return the files that match a pattern and are not on disk."""
        matching = (file for file in self.files if any(fnmatchcase(file, pattern) for pattern in patterns))
        return [file for file in matching if not (self.folder / file).exists()]

    def require(self, files: Collection[str]) -> None:
        lacking = [file for file in files if file not in self.files]
        if lacking:
            raise self.failure or InputError(f"{self.name} lacks {lacking[0]}; use another release or --revision.")

    def download(self, files: Collection[str], *, quiet: bool = False) -> None:
        from huggingface_hub import errors, hf_hub_download, snapshot_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        wanted = [file for file in files if not (self.folder / file).exists()]
        if not wanted:
            return
        self.require(wanted)
        with _explained(self.name), disable_progress_bars() if quiet else nullcontext():
            with suppress(errors.LocalEntryNotFoundError):
                snapshot_download(self.name, revision=self.commit, allow_patterns=list(map(glob.escape, wanted)))
            for (
                file
            ) in wanted:  # without a listing it returns with what is on disk. This gets the rest, or says why not
                hf_hub_download(self.name, file, revision=self.commit)

    def first_bytes(self, file: str, count: int) -> tuple[bytes, int]:
        """Return up to the first `count` bytes of a file, and its size, without downloading the rest."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import (
            build_hf_headers,
            hf_raise_for_status,
            http_stream_backoff,
        )

        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        url = hf_hub_url(self.name, file, revision=self.commit)
        request = http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT)
        with _explained(self.name), request as response:
            hf_raise_for_status(response)
            size = response.headers.get("Content-Range", "").rpartition("/")[2]  # a mirror may ignore the range
            return next(response.iter_bytes(count), b""), int(size or response.headers["Content-Length"])


def open_repository(name: HubName) -> Repository:
    """List a repository at its revision. If the hub will not, what was downloaded before stands in."""
    cached = cached_snapshot(name)
    try:
        with _explained(f"{name.repository}@{name.revision}" if name.revision else name.repository):
            return _listed(name, cached)
    except InputError as failure:
        if not cached:
            raise
        note(f"The hub does not list {name.repository} now, so only its files on disk are used.")
        return Repository(name.repository, cached.name, files_under(cached), failure)


def _listed(name: HubName, cached: Path | None) -> Repository:
    """`model_info` would not retry, so its request goes through the client's backoff."""
    from huggingface_hub import constants, errors, list_repo_files, resolve_revision, utils

    utils.validate_repo_id(name.repository)
    url = f"{constants.ENDPOINT}/api/models/{name.repository}/revision/{quote(name.revision or 'main', safe='')}"
    retries = 0 if cached else RETRIES
    response = utils.http_backoff("GET", url, max_retries=retries, headers=utils.build_hf_headers(), timeout=TIMEOUT)
    utils.hf_raise_for_status(response)
    model = response.json()
    commit = model.get("sha") or ""
    if not re.fullmatch("[0-9a-f]{40}", commit):
        raise ValueError("its answer names no commit")
    if not cached or cached.name != commit:
        with suppress(errors.RevisionResolutionError, errors.HfHubHTTPError):
            resolve_revision(name.repository, revision=name.revision)  # which the client remembers, for use offline
    files = [file["rfilename"] for file in model.get("siblings") or ()]  # a mirror may leave them out
    return Repository(name.repository, commit, sorted(files or list_repo_files(name.repository, revision=commit)))


def cached_snapshot(name: HubName) -> Path | None:
    """Return the folder of the revision's downloaded files. With no revision, the main branch's or else the newest."""
    from huggingface_hub import errors, resolve_revision

    snapshots = _snapshots(name.repository)
    with suppress(errors.RevisionResolutionError, errors.HFValidationError):
        folder = snapshots / resolve_revision(name.repository, revision=name.revision, local_files_only=True).resolved
        if folder.is_dir():
            return folder
    if name.revision:
        return None
    return max(snapshots.glob("*"), key=lambda folder: folder.stat().st_mtime, default=None)


def files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
        raise InputError(_diagnose(name, error)) from None


def _diagnose(name: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError | errors.RevisionResolutionError):
        error = error.__cause__ or error
    match error:
        case errors.GatedRepoError():
            return f"{name} is gated; accept its terms on its page on the hub, and {LOG_IN}."
        case errors.RepositoryNotFoundError():
            return f"{name} is not a folder, and is not on the hub; check the name, or if it is private {LOG_IN}."
        case errors.RevisionNotFoundError():
            return f"{name} is a revision that the hub does not have; name a branch, a tag or a commit."
        case errors.HFValidationError():
            return f"{name} is not a folder, and not a hub name; write one as OWNER/NAME."
        case errors.OfflineModeIsEnabled():
            return f"{name} is not a folder, nor whole on disk, and the hub is offline; unset HF_HUB_OFFLINE."
        case errors.HfHubHTTPError(response=response) if response.status_code >= 500 or response.status_code in BUSY:
            return f"The hub fails on {name} (HTTP {response.status_code}); try again later."
        case errors.HfHubHTTPError():
            return f"{name} is not a folder, and the hub refuses it ({reason(error)}); check the name, or {LOG_IN}."
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return f"{name} cannot be stored ({reason(error)}); make room, or set HF_HOME to another folder."
    problem = f"{name} is not a folder, nor whole on disk, and the hub cannot be reached ({reason(error)})"
    return f"{problem}; check whether you are offline."


def _snapshots(repository: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return expanded(HF_HUB_CACHE).resolve() / f"models--{repository.replace('/', '--')}" / "snapshots"
