"""Finds a GGUF by its path, or on the hub as OWNER/REPOSITORY:TAG, where it chooses the file that llama.cpp would."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath

from trimtab.errors import InputError
from trimtab.formats.gguf.header import PART, Gguf, HeaderCutShort, parse_part, part_paths, read_gguf, read_part
from trimtab.models.hub import HubName, Repository, cached_snapshot, hub_name, open_repository
from trimtab.system.paths import expanded
from trimtab.system.terminal import note
from trimtab.system.zero_tail import check_tail

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
NOT_MODELS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")  # in a file's name
HEADER_BYTES = 1 << 22  # fetched at first, and four times as many until the header is whole
MOST_LISTED = 30


def is_gguf(model: str) -> bool:
    """Say whether a MODEL argument means a GGUF.

    Any file does, since Ollama's have no suffix. So does a hub name with a tag, or whose only weights are GGUFs.
    """
    name = hub_name(model)
    if not name:
        path = expanded(model)
        return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())
    if name.tag:
        return True
    cached = cached_snapshot(name)
    if cached and any(cached.glob("*.safetensors")):
        return False
    files = open_repository(name).files
    return bool(_models(files)) and not any(file.endswith(".safetensors") for file in files)


def find_gguf(
    model: str, check: Callable[[Gguf], object] = lambda header: None, tags: Sequence[str] = DEFAULT_TAGS
) -> Gguf:
    """Open a GGUF, downloading it if need be. `check` sees the header before a download, and may refuse it.

    A hub name with no tag takes the first of `tags` that it has.
    """
    name = hub_name(model)
    if not name:
        return read_gguf(expanded(model), _read_downloaded)
    repository, parts = _locate(name, tags)
    if not all((repository.folder / part).exists() for part in parts):
        check(_header(repository, parts[0]))
        note(f"Downloading {parts[0]} of {repository.name}" + (f", in {len(parts)} parts" if parts[1:] else ""))
        repository.download(parts)
    return read_gguf(repository.folder / parts[0], _read_downloaded)


def peek_gguf(model: str) -> Gguf:
    """Read a GGUF's header alone. Its weights may be still on the hub."""
    name = hub_name(model)
    if not name:
        return read_gguf(expanded(model))
    repository, parts = _locate(name)
    return _header(repository, parts[0])


def finer_sibling(model: str, tags: Sequence[str]) -> str | None:
    """Return the name of the same model under one of these tags, in its repository or its folder."""
    name = hub_name(model)
    if name:
        files = open_repository(name).files
        return next((f"{name.repository}:{tag}" for tag in tags if choose_file(files, tag)), None)
    path = expanded(model)
    stem = re.split(r"[-.][^-.]*$", path.stem)[0].lower()  # without its own tag
    beside = {file.name.lower(): file for file in path.parent.iterdir() if file != path}
    wanted = (f"{stem}{separator}{tag.lower()}.gguf" for tag in tags for separator in "-.")
    return next((str(beside[name]) for name in wanted if name in beside), None)


def choose_file(files: Iterable[str], tag: str | None, usual: Sequence[str] = DEFAULT_TAGS) -> str | None:
    """Return the first model that has the tag as a whole word of its path. With no tag, a usual one, or any."""
    models = _models(files)
    for wanted in [tag] if tag else usual:
        word = re.compile(rf"(^|[-./]){re.escape(wanted)}([-.]|$)", re.IGNORECASE)
        found = next(filter(word.search, models), None)
        if found:
            return found
    return None if tag else next(iter(models), None)


def _read_downloaded(path: Path) -> Gguf:
    part = read_part(path)
    check_tail(path, part.tensors)
    return part


def _models(files: Iterable[str]) -> list[str]:
    """Return the GGUFs that are models, and of a split one its first part."""
    models = []
    for file in files:
        name = PurePosixPath(file).name.lower()
        part = PART.fullmatch(name)
        is_model = name.endswith(".gguf") and not any(word in name for word in NOT_MODELS)
        if is_model and (not part or int(part["number"]) == 1):
            models.append(file)
    return models


def _locate(name: HubName, tags: Sequence[str] = DEFAULT_TAGS) -> tuple[Repository, list[str]]:
    repository = open_repository(name)
    first = choose_file(repository.files, name.tag, tags)
    if first:
        parts = [part.as_posix() for part in part_paths(Path(first))]
        repository.require(parts)
        return repository, parts
    if repository.failure:
        raise repository.failure
    models = _models(repository.files)
    if not models:
        raise InputError(f"{name.repository} holds no GGUF; name it without :{name.tag}, or name one that does.")
    offered = dict.fromkeys(re.split(r"[-./]", PART.sub(r"\g<stem>.gguf", file))[-2] for file in models)
    raise InputError(f"{name.repository} has no GGUF for :{name.tag}; use {', '.join(list(offered)[:MOST_LISTED])}.")


def _header(repository: Repository, first: str) -> Gguf:
    def read(path: Path) -> Gguf:
        if path.exists():
            return read_part(path)
        count = HEADER_BYTES
        while True:
            content, size = repository.first_bytes(path.relative_to(repository.folder).as_posix(), count)
            try:
                return parse_part(path, content, size)
            except HeaderCutShort:
                if count >= size:
                    raise
                count *= 4

    return read_gguf(repository.folder / first, read)
