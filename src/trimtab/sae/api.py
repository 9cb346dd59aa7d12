"""The public functions features `trimtab features`. Each imports torch only when it is called."""

from pathlib import Path

from trimtab.sae.manifest import PROBE, ProbeManifest
from trimtab.sae.options import (
    FeaturesAuditOptions,
    FeaturesCacheOptions,
    FeaturesProbeOptions,
    FeaturesTagOptions,
    FeaturesTrainOptions,
)
from trimtab.sae.results import (
    FeaturesAuditResult,
    FeaturesCacheResult,
    FeaturesProbeResult,
    FeaturesTagResult,
    FeaturesTrainResult,
)
from trimtab.system.manifests import read_manifest
from trimtab.system.outputs import check_free, publish, publish_text, unused
from trimtab.system.private import make_private_folder


def features_train(options: FeaturesTrainOptions) -> FeaturesTrainResult:
    """Train a TopK SAE on each named layer's output, and save them in SAELens's format."""
    from trimtab.layerwise.workspace import state_budget, workspace
    from trimtab.sae import inputs, training

    model = inputs.open_model_for(options.out, options.model, options.device)
    trainer = training.SaeTrainer(model, options.layers, options.width, options.top_k, options.epochs)
    examples = inputs.open_examples(model, options, options.topics, options.seed)
    train, validation = training.sample_splits(examples, options.tokens, options.top_k)
    tokens = sum(len(example.ids) for example in train)
    job: list[object] = [options.model_dump(mode="json", exclude={"out", "state_memory", "revision"}), examples.digest]
    job += [model.device.type, str(model.layerwise.dtype)]
    budget = state_budget(options.state_memory, model.device)
    with workspace(options.out, model.checkpoint.source, job, budget, trainer.disk_bytes(tokens)) as work:
        fits = trainer.run(train, validation, work / "unfinished")
        out = str(publish(work / "unfinished", options.out))
    return FeaturesTrainResult(out=out, tokens=tokens, measured_on="validation" if validation else "train", layers=fits)


def features_cache(options: FeaturesCacheOptions) -> FeaturesCacheResult:
    """Store each token's strongest SAE features and its topic, for `FeatureCache.open`."""
    from trimtab.layerwise.workspace import state_budget, workspace
    from trimtab.sae import caching, finding, inputs

    model = inputs.open_model_for(options.out, options.model, options.device)
    selection = inputs.selection_of(options)
    examples = inputs.open_examples(model, options, options.topics, options.seed)
    caching.check_train_split(examples)
    inputs.check_tokenizable(examples)
    saes = finding.find_saes(selection, model.checkpoint)
    encoder = caching.Encoder(model.layerwise, saes, options.top_k)
    origin = inputs.origin_of(encoder, selection)
    job = [origin.model_dump(), examples.digest, examples.topics, options.seed, options.cap, options.sequence_length]
    job += [model.device.type, str(model.layerwise.dtype), [file.spec.settings for file in saes]]
    budget = state_budget(options.state_memory, model.device)
    with workspace(options.out, model.checkpoint.source, job, budget, 0) as work:
        shards = encoder.write_shards(examples, work)
        folder = work / "unfinished"
        summary = encoder.finish(shards, options.cap, examples.topics, folder)
        caching.write_manifest(folder, summary, origin, examples, options.data, options.cap, len(shards))
        make_private_folder(folder)  # its token ids spell the records
        return FeaturesCacheResult(**dict(summary), out=str(publish(folder, options.out)))


def features_probe(options: FeaturesProbeOptions) -> FeaturesProbeResult:
    """Train a token-level topic classifier on a cache, and measure it against one on dense activations."""
    from trimtab.layerwise.workspace import scratch_beside, state_budget
    from trimtab.sae import inputs, probing
    from trimtab.sae.cache import FeatureCache

    cache = FeatureCache.open(options.cache)
    out = options.out or unused(Path(f"{options.cache.resolve()}-probe"))
    check_free(out)
    probing.check_labels(cache, options.cache)
    model, encoder, origin = inputs.reopen(cache.manifest.origin, options.model, options.sae, options.device)
    baseline = probing.DenseBaseline(cache, model, [file.spec.site for file in encoder.saes])
    with scratch_beside(out, state_budget(options.state_memory, model.device), baseline.disk_bytes) as work:
        probe, result = probing.train_and_compare(cache.to(model.device), baseline, work)
        page = _page("probe", f"Probe of {options.cache.name}", result)
        probing.save_probe(probe, cache, origin, page, work / "unfinished")
        out = publish(work / "unfinished", out)
    return result.model_copy(update={"out": str(out), "report": str(out / probing.REPORT)})


def features_tag(options: FeaturesTagOptions) -> FeaturesTagResult:
    """Find a probe's topics in new text."""
    from trimtab.layerwise.workspace import scratch, state_budget
    from trimtab.sae import inputs, tagging
    from trimtab.sae.examples import LabelledTexts

    if options.out:
        check_free(options.out)
    manifest = read_manifest(options.probe / PROBE, ProbeManifest, "trimtab features probe")
    records = tagging.read_records(options.text, options.data, options.columns, manifest.chats)
    model, encoder, _ = inputs.reopen(manifest.origin, options.model, options.sae, options.device)
    probe, columns = tagging.load_probe(options.probe, manifest, encoder)
    # Tags in --data are removed, as they were in training. --text is taken as it is.
    maker = model.row_maker.within(options.sequence_length)
    examples = LabelledTexts(lambda: records, model.tokenizer, maker, manifest.topics if options.data else [])
    inputs.check_tokenizable(examples)
    with scratch(state_budget(options.state_memory, model.device)):
        texts = tagging.tag(examples, encoder, probe, columns, manifest.topics)
    result = FeaturesTagResult(topics=manifest.topics, texts=texts)
    if options.out:
        result.report = str(publish_text(_page("tag", "Topics", result), options.out))
    return result


def features_audit(options: FeaturesAuditOptions) -> FeaturesAuditResult:
    """Run two models through the same SAEs, and list the features that faded in the second."""
    from trimtab.layerwise.loading import check_vocabulary, open_model
    from trimtab.layerwise.workspace import scratch, state_budget
    from trimtab.sae import audit, inputs

    if options.out:
        check_free(options.out)
    original = open_model(options.original, options.device)
    candidate = open_model(options.candidate, str(original.device))
    check_vocabulary(original, candidate)
    examples = inputs.open_examples(original, options, options.topics)
    rows, topics = audit.held_out_rows(examples, options.tokens, candidate.checkpoint.source)
    auditor = inputs.open_auditor(inputs.selection_of(options), original, candidate)
    with scratch(state_budget(options.state_memory, original.device)):
        result = FeaturesAuditResult(**dict(auditor.audit(rows, topics)))
    if options.out:
        title = f"Features of {original.checkpoint.source.public_name} in {candidate.checkpoint.source.public_name}"
        result.report = str(publish_text(_page("audit", title, result), options.out))
    return result


def _page(template: str, title: str, result: object) -> str:
    from trimtab.evaluate.report import render_page

    return render_page(f"sae/templates/{template}.html.jinja", title=title, result=result)
