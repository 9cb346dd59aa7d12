"""Resolves `--sae`, `--layers`, `--width` and `--l0` to one SAE for each layer, and downloads only those."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import torch

from trimtab.errors import InputError
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.models.tree import Tree, find_tree
from trimtab.sae.formats import FORMATS, SaeFile, SaeSpec, unusable
from trimtab.sae.manifest import SaeSelection
from trimtab.sae.sites import width_at
from trimtab.system.paths import expanded

SCOPE_2 = re.compile(r"(gemma-scope-2-\w+-(?:it|pt))-(res|mlp|att)(-all)?")
SCOPE_2_FOLDERS = {"res": "resid_post", "mlp": "mlp_out", "att": "attn_out"}
SCOPE_1 = re.compile(r"(gemma-scope-\d+b-(?:it|pt)-(?:res|mlp|att))(-canonical)?")
SCOPE_PATH = re.compile(r"layer_(\d+)[_/]width_([^_/]+)[_/](?:average_)?l0_([^_/]+)/")
CANONICAL_L0 = 100


def find_saes(selection: SaeSelection, checkpoint: Checkpoint) -> list[SaeFile]:
    """Return the selected SAEs in order of layer, each checked against the model."""
    found: dict[int, tuple[Tree, str, SaeSpec]] = {}
    for name in selection.sae:
        tree = find_tree(_repository(name))
        for file in _narrowed(tree, name, selection):
            spec = _read_spec(tree, file)
            if selection.layers and spec.site.layer not in selection.layers:
                continue
            other, twin, _ = found.setdefault(spec.site.layer, (tree, file, spec))
            if (other.root, twin) != (tree.root, file):
                raise InputError(
                    f"Layer {spec.site.layer} has two SAEs, {other.root}/{twin} and {tree.root}/{file}; "
                    "name the folder of one with --sae."
                )
    missing = [layer for layer in selection.layers if layer not in found]
    if missing or not found:
        raise InputError(
            f"{', '.join(selection.sae)} has no such SAE{f' for layer {missing[0]}' if missing else ''}; "
            "check --layers, --width and --l0."
        )
    widths = {layer: width_at(checkpoint, spec.site) for layer, (_, _, spec) in sorted(found.items())}
    return [_fetched(*found[layer], width) for layer, width in widths.items()]


def _repository(name: str) -> str:
    """Translate SAELens's name for a release of Gemma Scope to its folder on the hub. Leave any other name."""
    if expanded(name).exists():
        return name
    found = SCOPE_2.fullmatch(name)
    if found:
        return f"google/{found[1]}/{SCOPE_2_FOLDERS[found[2]]}{'_all' if found[3] else ''}"
    found = SCOPE_1.fullmatch(name)
    return f"google/{found[1]}" if found else name


def _narrowed(tree: Tree, name: str, selection: SaeSelection) -> list[str]:
    """Return the selected files of weights. Gemma Scope has many for each layer, which their paths tell apart."""
    files = [file for file in tree.files if PurePosixPath(file).name in FORMATS]
    if not files:
        raise InputError(f"{name} holds no SAE; name a folder with {' or '.join(FORMATS)} in it or under it.")
    paths = list(filter(None, map(SCOPE_PATH.search, files)))
    if not paths and (selection.width or selection.l0):
        raise InputError(f"--width and --l0 choose among Gemma Scope's folders, and {name} has none; leave them out.")
    if not paths or (len(files) == 1 and not (selection.width or selection.l0)):
        return files
    chosen = []
    for layer in selection.layers or sorted({int(path[1]) for path in paths}):
        here = [path for path in paths if (int(path[1]), path[2]) == (layer, selection.width or "16k")]
        l0 = _l0([path[3] for path in here], selection.l0 or (str(CANONICAL_L0) if "-canonical" in name else "small"))
        chosen += [path.string for path in here if path[3] == l0]
    return chosen


def _l0(offered: Sequence[str], wanted: str) -> str:
    """Return the L0 to take. Gemma Scope 1 offers numbers, of which the nearest is taken."""
    numbers = sorted((choice for choice in offered if choice.isdigit()), key=int)
    if not numbers:
        return wanted
    if wanted.isdigit():
        return min(numbers, key=lambda choice: abs(int(choice) - int(wanted)))
    return numbers[{"small": 0, "medium": len(numbers) // 2, "big": -1}[wanted]]


def _read_spec(tree: Tree, file: str) -> SaeSpec:
    path = PurePosixPath(file)
    whole = f"{tree.root}/{file}"
    config_name, read = FORMATS[path.name]
    beside = str(path.with_name(config_name))
    try:
        there = beside in tree.files or expanded(tree.root).joinpath(beside).is_file()
        return read(whole, json.loads(tree.fetch(beside).read_bytes()) if there else {})
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise unusable(whole, error) from None


def _fetched(tree: Tree, file: str, spec: SaeSpec, width: int) -> SaeFile:
    sae = SaeFile(f"{tree.root}/{file}", tree.fetch(file), spec)
    inputs = len(sae.load(torch.device("cpu")).w_enc)
    if inputs != width:
        raise InputError(f"{sae.name} takes {inputs} inputs, and the model gives {width}; name an SAE of this model.")
    return sae
