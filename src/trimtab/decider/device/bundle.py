"""A folder of row-prefill graphs with a head and a tokenizer: trimtab's own, or one of Kev's."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trimtab.decider.decider import Decider
from trimtab.decider.device.files import MANIFEST, BundleManifest, Hashed, hashes
from trimtab.decider.device.host import Accelerator, Host
from trimtab.decider.head import Head
from trimtab.errors import InputError
from trimtab.models.source import Source
from trimtab.system.lfs import reject_lfs_pointer
from trimtab.system.manifests import read_manifest
from trimtab.system.terminal import note
from trimtab.text.tokenizer import Tokenizer


@dataclass
class Bundle:
    source: Source
    accelerator: Accelerator

    @cached_property
    def manifest(self) -> BundleManifest | None:
        """Return trimtab's manifest, or None for another maker's bundle."""
        is_ours = "trimtab_version" in self.source.read_json(MANIFEST)
        return read_manifest(self.source.folder / MANIFEST, BundleManifest, "trimtab export") if is_ours else None

    @cached_property
    def head(self) -> Head:
        return Head.read(self._head_file)

    @cached_property
    def host(self) -> Host:
        return Host(self._graph_files, self.head.settings.pad_token_id, self.accelerator)

    @cached_property
    def decider(self) -> Decider:
        tokenizer = Tokenizer(Source(self.source.name, self._tokenizer_file.parent))
        return Decider(self.source.name, self.host, self.head, tokenizer.encode_piece)

    @cached_property
    def hashes(self) -> dict[str, Hashed]:
        """Return the hashes of the files that decide the bundle's answers."""
        files = [*self._graph_files, self._head_file, self._head_file.with_suffix(".json"), self._tokenizer_file]
        return hashes(filter(Path.is_file, files), self.source.folder)

    def check(self, *, strictly: bool) -> None:
        """Compare the files with the manifest. Unless `strictly`, only note a change, so that it can be measured."""
        listed = self.manifest.files if self.manifest else None
        if listed and (changed := [name for name, found in self.hashes.items() if listed.get(name) != found]):
            problem = f"{changed[0]} in {self.source.name} does not match {MANIFEST}"
            if strictly:
                raise InputError(f"{problem}; restore it, or remove {MANIFEST} if the change was meant.")
            note(f"{problem}, and is run as it stands.")

    @property
    def _graph_files(self) -> list[Path]:
        files = sorted(self.source.folder.glob("*.tflite"))
        if not files:
            raise InputError(f"{self.source.name} has no .tflite file; name what `trimtab export --to litert` wrote.")
        for path in files:
            reject_lfs_pointer(path)
        return files

    @cached_property
    def _head_file(self) -> Path:
        return self._only("head/*.safetensors", "*head*.safetensors")

    @cached_property
    def _tokenizer_file(self) -> Path:
        return self._only("tokenizer/tokenizer.json", "tokenizer.json")

    def _only(self, *patterns: str) -> Path:
        found = [path for pattern in patterns for path in self.source.folder.glob(pattern)]
        if len(found) != 1:
            raise InputError(f"{self.source.name} needs exactly one {' or '.join(patterns)}; restore the bundle.")
        reject_lfs_pointer(found[0])
        return found[0]
