"""`trimtab features train`."""

import json
from pathlib import Path

import torch

from trimtab.checkpoint.skeleton import path_of
from trimtab.errors import InputError
from trimtab.layerwise.loading import open_model
from trimtab.layerwise.workspace import state_budget, workspace
from trimtab.outputs import check_free, publish
from trimtab.sae.examples import rows_of, users_tokens
from trimtab.sae.fit import fit_sums, judge
from trimtab.sae.formats import SaeFile, saelens
from trimtab.sae.inputs import open_examples
from trimtab.sae.options import FeaturesTrainOptions
from trimtab.sae.results import FeaturesTrainResult
from trimtab.sae.sites import Site, activations, width_at
from trimtab.sae.training import save_sae, train_sae
from trimtab.terminal import note

FEATURES_PER_INPUT = 8
VALIDATION_SHARE = 1 / 8  # of --tokens


def run(options: FeaturesTrainOptions) -> FeaturesTrainResult:
    check_free(options.out)
    model = open_model(options.model, options.device)
    checkpoint, sites = model.checkpoint, [Site(layer) for layer in options.layers]
    check_free(options.out, checkpoint.source.folder)
    inputs = max(width_at(checkpoint, site) for site in sites)
    if options.top_k > (width := options.width or FEATURES_PER_INPUT * inputs):
        raise InputError(f"--top-k {options.top_k} is more than the {width} features; lower it, or raise --width.")
    examples = open_examples(options, model, options.seed)
    training = examples.sample(options.tokens, "train")
    held = examples.sample(int(options.tokens * VALIDATION_SHARE) + 1, "validation")
    tokens = sum(len(one.roles) for one in training)
    if sum(users_tokens(training)) < options.top_k:
        raise InputError(f"Too little text: the training records have {tokens} tokens; add records to --data.")
    counted = torch.tensor(users_tokens(held or training), device=model.device)

    job = [
        options.model_dump(mode="json", exclude={"out", "state_memory"}),
        examples.digest,
        str(model.layerwise.dtype),
    ]
    needed = 8 * inputs * (width * len(sites) + 2 * tokens)
    with workspace(
        options.out, checkpoint.source, job, state_budget(options.state_memory, model.device), needed
    ) as work:
        fits, folder = [], work / "unfinished"
        folder.mkdir(exist_ok=True)
        note(f"Running {tokens:,} training tokens through the model")
        for number, values in activations(model.layerwise, rows_of(training + held), sites):
            layer = options.layers[number]
            if not (saved := folder / f"layer_{layer}").exists():
                sae = train_sae(values[:tokens], width, options.top_k, options.epochs, f"Training layer {layer}'s SAE")
                module = path_of(checkpoint.skeleton, checkpoint.layers[layer])
                save_sae(sae, work / "next", checkpoint.source.public_name, layer, module)
                (work / "next").rename(saved)
            file, judged = _saved(saved), values[tokens:] if held else values
            sae = file.load(model.device)
            fits.append(judge(file, width, fit_sums(sae, judged, sae.encode(judged), counted)))
            if fits[-1].warning:
                note(f"{fits[-1].warning} More text or more --epochs would help.")
        out = str(publish(folder, options.out))
    return FeaturesTrainResult(out=out, tokens=tokens, measured_on="validation" if held else "train", layers=fits)


def _saved(folder: Path) -> SaeFile:
    layout = saelens(folder.name, json.loads((folder / "cfg.json").read_bytes()))
    return SaeFile(folder.name, folder / "sae_weights.safetensors", layout)
