"""Lists the files under a folder, here or on the hub, where each is downloaded only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, reason
from trimtab.paths import expanded


@dataclass(frozen=True)
class Tree:
    root: str  # an absolute path, or a repository
    files: list[str]  # under the root
    fetch: Callable[[str], Path]


def find_tree(name: str) -> Tree:
    """List a folder, a file, or OWNER/REPOSITORY with any path after it."""
    if (path := expanded(name)).exists():
        root = (path if path.is_dir() else path.parent).absolute()
        return Tree(str(root), _files(root) if path.is_dir() else [path.name], root.joinpath)
    if name.startswith((".", "/", "~")) or "/" not in name:
        raise InputError(f"{name} does not exist; name a folder, or a repository on the hub as OWNER/NAME.")
    import huggingface_hub as hub

    owner, repository, *inside = name.strip("/").split("/")
    repository = f"{owner}/{repository}"

    def asking(function: Callable[..., Any], *arguments: str) -> Any:
        try:
            return function(repository, *arguments)
        except Exception as error:  # the hub's errors and its HTTP client's share no narrower base
            raise InputError(
                f"{name} is not a folder, and the hub did not provide it ({reason(error)}); "
                "check the name, your connection and, if it is gated, your login."
            ) from None

    try:
        files = asking(hub.list_repo_files)
    except InputError:  # what was downloaded before still serves
        if not (cached := _cached_snapshots(repository)):
            raise
        files = _files(max(cached, key=lambda one: one.stat().st_mtime))
    files = [file for file in files if file.split("/")[: len(inside)] == inside]
    return Tree(repository, files, lambda file: Path(asking(hub.hf_hub_download, file)))


def _cached_snapshots(repository: str) -> list[Path]:
    from huggingface_hub.constants import HF_HUB_CACHE

    return list(Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}").glob("snapshots/*"))


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
