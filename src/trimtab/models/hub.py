"""Talks to the hub. A passing error is retried, what is on disk is used, and a failure says which kind it is.

The hub's client takes a fifth of a second to import, which a local model should not pay, so functions import it.
"""

import re
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from trimtab.errors import InputError, reason
from trimtab.system.paths import expanded
from trimtab.system.terminal import note

T = TypeVar("T")

NAME = re.compile(r"(\w[^/:@]*(?:/[^/:@]+)?)(?::([^@]+))?(?:@([^/].*))?")
WAITS = (1, 2, 4)  # seconds before each retry
TIMEOUT = 30  # seconds
BUSY = (408, 429)  # the statuses under 500 that are worth a retry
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
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import disable_progress_bars

        wanted = [file for file in files if not (self.folder / file).exists()]
        self.require(wanted)
        with disable_progress_bars() if quiet else nullcontext():
            for file in wanted:
                ask(self.name, partial(hf_hub_download, self.name, file, revision=self.commit))

    def opening(self, file: str, count: int) -> tuple[bytes, int]:
        """Return up to the first `count` bytes of a file, and its size, without downloading the rest."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        def attempt() -> tuple[bytes, int]:
            headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
            url = hf_hub_url(self.name, file, revision=self.commit)
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT) as response:
                hf_raise_for_status(response)
                size = response.headers.get("Content-Range", "").rpartition("/")[2]  # a mirror may ignore the range
                return next(response.iter_bytes(count), b""), int(size or response.headers["Content-Length"])

        return ask(self.name, attempt)


def open_repository(name: HubName) -> Repository:
    """List a repository at its revision. If the hub will not, what was downloaded before stands in."""
    from huggingface_hub import HfApi

    def attempt() -> Repository:
        model = api.model_info(name.repository, revision=name.revision, timeout=TIMEOUT)
        commit = model.sha or ""
        if not re.fullmatch("[0-9a-f]{40}", commit):
            raise ValueError("its answer names no commit")
        files = [file.rfilename for file in model.siblings or ()]  # a mirror may leave them out
        return Repository(
            name.repository, commit, sorted(files or api.list_repo_files(name.repository, revision=commit))
        )

    api = HfApi()
    cached = cached_snapshot(name)
    try:
        found = ask(name.repository + (f"@{name.revision}" if name.revision else ""), attempt, has_copy=bool(cached))
    except InputError as failure:
        if not cached:
            raise
        note(f"The hub does not list {name.repository} now, so only its files on disk are used.")
        return Repository(name.repository, cached.name, files_under(cached), failure)
    if name.revision != found.commit and cached != found.folder:
        with suppress(OSError):  # the cache may be read-only
            reference = _reference(name)
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(found.commit)
    return found


def cached_snapshot(name: HubName) -> Path | None:
    """Return the folder of the revision's downloaded files. With no revision, the main branch's or else the newest."""
    snapshots = _snapshots(name.repository)
    reference = _reference(name)
    commit = (reference.read_text().strip() if reference.is_file() else name.revision) or "main"
    if (snapshots / commit).is_dir():
        return snapshots / commit
    return None if name.revision else max(snapshots.glob("*"), key=lambda one: one.stat().st_mtime, default=None)


def files_under(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def ask(name: str, request: Callable[[], T], *, has_copy: bool = False) -> T:
    """Make a request about `name`, and again after an error that may pass. `has_copy` spares the wait when offline."""
    waits = iter(WAITS)
    while True:
        try:
            return request()
        except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
            message, may_pass = _diagnose(name, error, has_copy)
            if not may_pass or (wait := next(waits, None)) is None:
                raise InputError(message) from None
        note(f"The hub failed on {name}; trying again in {wait} s.")
        time.sleep(wait)


def _diagnose(name: str, error: BaseException, has_copy: bool) -> tuple[str, bool]:
    """Return what to tell the user, and whether another try may succeed."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    match error:
        case errors.GatedRepoError():
            return f"{name} is gated; accept its terms on its page on the hub, and {LOG_IN}.", False
        case errors.RepositoryNotFoundError():
            return (
                f"{name} is not a folder, and is not on the hub; check the name, or if it is private {LOG_IN}.",
                False,
            )
        case errors.RevisionNotFoundError():
            return f"{name} is a revision that the hub does not have; name a branch, a tag or a commit.", False
        case errors.HFValidationError():
            return f"{name} is not a folder, and not a hub name; write one as OWNER/NAME.", False
        case errors.OfflineModeIsEnabled():
            return f"{name} is not a folder, nor whole on disk, and the hub is offline; unset HF_HUB_OFFLINE.", False
        case errors.HfHubHTTPError(response=response) if response.status_code >= 500 or response.status_code in BUSY:
            return f"The hub keeps failing on {name} (HTTP {response.status_code}); try again later.", True
        case errors.HfHubHTTPError():
            return (
                f"{name} is not a folder, and the hub refuses it ({reason(error)}); check the name, or {LOG_IN}.",
                False,
            )
        case OSError(errno=int()) if not isinstance(error, ConnectionError | TimeoutError):
            return f"{name} cannot be stored ({reason(error)}); make room, or set HF_HOME to another folder.", False
    problem = f"{name} is not a folder, nor whole on disk, and the hub cannot be reached ({reason(error)})"
    return f"{problem}; check whether you are offline.", not has_copy


def _reference(name: HubName) -> Path:
    """Return the file in which the hub's cache keeps the commit of a branch or a tag, for use offline."""
    return _snapshots(name.repository).parent / "refs" / (name.revision or "main")


def _snapshots(repository: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return expanded(HF_HUB_CACHE).resolve() / f"models--{repository.replace('/', '--')}" / "snapshots"
