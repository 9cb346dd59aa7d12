"""Lists the files under a folder, here or on the hub, where each is downloaded only when it is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trimtab.errors import InputError
from trimtab.models.hub import HubName, files_under, open_repository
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
    owner, project, *inside = name.strip("/").split("/")
    repository = open_repository(HubName(f"{owner}/{project}", None, None))

    def fetch(file: str) -> Path:
        repository.download([file], quiet=file.endswith(".json"))
        return repository.folder / file

    files = [file for file in repository.files if file.split("/")[: len(inside)] == inside]
    return Tree(repository.name, files, fetch)
