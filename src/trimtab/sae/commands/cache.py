"""`trimtab features cache`."""

from importlib.metadata import version
from pathlib import Path

from trimtab.errors import InputError
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import state_budget, workspace
from trimtab.outputs import check_free, publish
from trimtab.sae.cache import read_tensors, shard_name, write_tensors
from trimtab.sae.caching import LARGEST, SHARD_TOKENS, Encoder
from trimtab.sae.examples import Examples, in_groups
from trimtab.sae.finding import find_saes
from trimtab.sae.inputs import choice_of, open_examples, origin_of
from trimtab.sae.manifest import CACHE, CacheManifest
from trimtab.sae.options import FeaturesCacheOptions
from trimtab.sae.results import FeaturesCacheResult
from trimtab.terminal import note, progress


def run(options: FeaturesCacheOptions) -> FeaturesCacheResult:
    check_free(options.out)
    model, choice = open_model(options.model, options.device), choice_of(options)
    check_free(options.out, model.checkpoint.source.folder)
    examples = open_examples(options, model, options.seed)
    if not any(examples.split_of(record) == "train" for record in examples.records()):
        raise InputError("No record is for training, and those choose the columns; add records, or mend their splits.")
    saes = find_saes(choice, model.checkpoint)
    encoder = Encoder(model.layerwise, saes, options.top_k)
    origin = origin_of(encoder, choice)
    job = [origin.model_dump(), examples.digest, examples.topics, options.seed, options.cap]
    job += [model.device.type, str(model.layerwise.dtype), [file.layout.settings for file in saes]]
    with workspace(
        options.out, model.checkpoint.source, job, state_budget(options.state_memory, model.device), 0
    ) as work:
        shards, folder = _encode(encoder, examples, work), work / "unfinished"
        folder.mkdir(exist_ok=True)
        summary = encoder.finish(shards, options.cap, examples.topics, folder)
        manifest = CacheManifest(
            **dict(summary),
            trimtab_version=version("trimtab"),
            origin=origin,
            data=[Path(name).name for name in options.data],
            data_sha256=examples.digest,
            seed=options.seed,
            cap=options.cap,
            shards=len(shards),
        )
        (folder / CACHE).write_text(manifest.model_dump_json(indent=2, ensure_ascii=True))
        out = publish(folder, options.out)
    if summary.overflowed:
        note(f"{summary.overflowed:,} values are beyond float16, and are stored as {LARGEST:,.0f}.")
    return FeaturesCacheResult(**dict(summary), out=str(out))


def _encode(encoder: Encoder, examples: Examples, work: Path) -> list[Path]:
    """The shards that a stopped run did not finish. A mismatch is told after the first, before the long work."""
    if finished := len(list(work.glob("shard-*"))):
        note(f"Resuming after {finished} shard(s).")
    shards = list[Path]()
    for group in in_groups(
        progress(examples, "Caching records", examples.count), SHARD_TOKENS[encoder.layerwise.device.type]
    ):
        shards.append(work / shard_name(len(shards)))
        if not shards[-1].exists():
            write_tensors(encoder.shard(group), shards[-1])
            for fit in encoder.fits(read_tensors(shards[0])) if len(shards) == 1 else ():
                if fit.warning:
                    note(fit.warning)
    return shards
