"""`trimtab device rows`."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from trimtab.decider import loading as opening
from trimtab.decider.device import files
from trimtab.decider.device.fixtures import FIRST_ROWS, make_oracle, rows_of, timing_rows
from trimtab.decider.device.judging import judge_results
from trimtab.decider.files import read_requests
from trimtab.decider.layout import Layout
from trimtab.decider.options import DeviceRowsOptions
from trimtab.decider.parity import is_near_tie
from trimtab.decider.results import DeviceRowsResult
from trimtab.decider.schema import Request
from trimtab.errors import InputError
from trimtab.manifests import read_manifest
from trimtab.models.source import Source
from trimtab.outputs import check_free, publish_file
from trimtab.paths import expanded
from trimtab.terminal import note

if TYPE_CHECKING:
    from trimtab.decider.device.bundle import Bundle


def run(options: DeviceRowsOptions) -> DeviceRowsResult:
    check_free(options.out)
    requests, bundle = read_requests(options.data), opening.open_bundle(options.bundle)
    results = options.results and read_manifest(options.results, files.Results, "trimtab device run")
    bundle.check(strictly=False)
    host, source = bundle.host, _find_oracle(options, bundle)
    check_free(options.out, source.folder, bundle.source.folder)
    decider = opening.open_checkpoint(source, options.device)
    bundle.decider.layout.check(decider.layout.sample(requests))
    oracle = make_oracle(decider, requests, host.context)
    oracle.fingerprint, fit_no_graph = opening.fingerprint(source), oracle.fit_no_graph
    broken = judge_results(oracle, results).broken if results else []
    cut = {
        f"{kind}_L{length}.json": files.Rows(L=length, pad_id=host.pad_id, rows=rows_of(oracle, kind, length, broken))
        for kind in FIRST_ROWS
        for length in host.graphs
    }
    contents: dict[str, BaseModel] = {
        **cut,
        files.TIMING: _timing(bundle, decider.layout, requests),
        files.ORACLE: oracle,
    }
    sources = {
        "data": files.hashes(map(expanded, options.data)),
        "bundle": bundle.hashes,
        "oracle": files.hashes([*opening.deciding_files(source), *(source.weight_files if source.config else ())]),
        "results": files.hashes([options.results] if options.results else []),
    }

    def write(folder: Path) -> None:
        folder.mkdir()
        for name, content in contents.items():
            (folder / name).write_text(content.model_dump_json(ensure_ascii=True))
        written = files.hashes(map(folder.joinpath, contents))
        manifest = files.RowsManifest(
            trimtab_version=version("trimtab"), files=written, sources=sources, fit_no_graph=fit_no_graph
        )
        (folder / files.MANIFEST).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))

    return DeviceRowsResult(
        out=str(publish_file(write, options.out)),
        files={name: len(one.rows) for name, one in cut.items()},
        fit_no_graph=fit_no_graph,
        near_ties=sum(is_near_tie(oracle.probabilities[row.key]) for row in oracle.rows[:-1]),
        red_arm=oracle.red_arm,
    )


def _find_oracle(options: DeviceRowsOptions, bundle: "Bundle") -> Source:
    if options.model:
        return opening.find_checkpoint(options.model)
    if manifest := bundle.manifest:
        beside = bundle.source.folder.resolve() / manifest.source
        name = str(beside) if manifest.source.startswith(".") else manifest.source
        with suppress(InputError):
            source = opening.find_checkpoint(name)
            if opening.fingerprint(source) == manifest.source_fingerprint:
                return source
    raise InputError(f"The checkpoint that {options.bundle} was made from was not found; name it with --model.")


def _timing(bundle: "Bundle", layout: Layout, requests: Sequence[Request]) -> files.TimingFile:
    host, sets = bundle.host, []
    for name, rows, synthetic in timing_rows(layout, requests):
        if (tokens := max(len(row.ids) for row in rows)) > host.context:
            note(f"The timing rows of {name} fit no graph, and are left out.")
        else:
            length = host.shortest(tokens).length
            sets.append(files.TimingRows(L=length, pad_id=host.pad_id, rows=rows, name=name, synthetic=synthetic))
    return files.TimingFile(sets=sets)
