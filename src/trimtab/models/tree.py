"""Lists the files under a folder, here or on the hub, where each is downloaded only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trimtab.errors import InputError
from trimtab.models.hub import HubName, ask, cached_snapshot, files_under
from trimtab.system.paths import expanded


@dataclass(frozen=True)
class Tree:
    root: str  # an absolute path, or a repository
    files: list[str]  # under the root
    fetch: Callable[[str], Path]


def find_tree(name: str) -> Tree:
    """List a folder, a file, or OWNER/REPOSITORY with any path after it."""
    path = expanded(name)
    if path.exists():
        root = (path if path.is_dir() else path.parent).absolute()
        return Tree(str(root), files_under(root) if path.is_dir() else [path.name], root.joinpath)
    if name.startswith((".", "/", "~")) or "/" not in name:
        raise InputError(f"{name} does not exist; name a folder, or a repository on the hub as OWNER/NAME.")
    import huggingface_hub as hub

    owner, repository, *inside = name.strip("/").split("/")
    repository = f"{owner}/{repository}"
    cached = cached_snapshot(HubName(repository, None, None))
    try:
        files = ask(repository, lambda: hub.list_repo_files(repository), has_copy=bool(cached))
    except InputError:  # what was downloaded before still serves
        if not cached:
            raise
        files = files_under(cached)
    files = [file for file in files if file.split("/")[: len(inside)] == inside]
    return Tree(repository, files, lambda file: Path(ask(repository, lambda: hub.hf_hub_download(repository, file))))
