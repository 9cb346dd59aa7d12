"""Uses of what 67c696f stored. Each runs in its own copy of those files, and returns plain data."""

import hashlib
import json
import shutil
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

import trimtab
import trimtab.proofs
from tests.release.usage import REQUESTS, command, gated, pick, read_json, served, steady

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def observations_give_the_same_cut():
    found = {}
    for score in ("reap", "frequency"):
        flags = f"--experts 2 --neurons 8 --score {score} --no-repair --out {score}"
        found[score] = steady(command(f"shrink moe --observations observations.safetensors {flags}"), "out")
        found[f"{score} kept"] = read_json(f"{score}/trimtab.json")["kept"]
        found[f"{score} selection"] = read_json(f"{score}/reap_selection.json")
    return found


@case
def the_gate_leaves_out_what_observations_saw():
    """The observations list chats that have tools, under keys that do not cover the tools."""
    flags = "--data data/text.jsonl --holdout data/tools.jsonl --experts 2 --no-repair --out cut"
    result = command(f"shrink moe --observations observations.safetensors {flags}")
    return pick(result, "tokens", "kl") | pick(read_json("cut/trimtab.json"), "calibration_records")


@case
def the_gate_leaves_out_what_a_shrunk_model_saw():
    """Its `trimtab.json` lists chats that have tools, under keys that do not cover the tools."""
    return {data: gated("moe", "shrunk", f"data/{data}.jsonl") for data in ("tools", "chats")}


@case
def the_gate_leaves_out_what_an_exported_gguf_saw():
    return {data: gated("dense", "gguf/Q4_0.gguf", f"data/{data}.jsonl") for data in ("tools", "chats")}


@case
def an_export_inherits_the_records_of_a_shrunk_model():
    command("export shrunk --quant f16 --out shrunk.gguf")
    fields = gguf.GGUFReader("shrunk.gguf").fields
    keys = ("calibration_records", "calibration_tokens", "source_fingerprint")
    return {key: fields[f"trimtab.{key}"].contents() for key in keys} | gated("moe", "shrunk.gguf", "data/tools.jsonl")


@case
def exported_and_tuned_ggufs_write_the_same_tokens():
    flags = "--raw --prompt river --max-tokens 24 --seed 1 --threads 1"
    models = ("gguf/Q4_0.gguf", "gguf/Q8_0.gguf", "gguf/Q8_0.gguf --exact")
    return {model: steady(command(f"run {model} {flags}")) for model in models}


@case
def export_without_data_gives_the_same_tensor_bytes():
    """These checkpoints are wide enough for K-quants, so they are drawn here from NumPy's frozen random stream."""
    found = {}
    for name, recipe in read_json("wide.json").items():
        shutil.copytree("dense", name, ignore=shutil.ignore_patterns("*.safetensors"))
        Path(name, "config.json").write_text(json.dumps(recipe["config"]))
        random = np.random.RandomState(0)
        weights = {
            key: random.randint(-2000, 2000, (3, *shape)).sum(0) / 2**15 for key, shape in recipe["shapes"].items()
        }
        save_file({key: one.astype(np.float32) for key, one in weights.items()}, f"{name}/model.safetensors")
        for quant in ("f16", "q8_0", "q4_0"):
            tensors = gguf.GGUFReader(
                command(f"export {name} --quant {quant} --out {name}-{quant}.gguf")["out"]
            ).tensors
            found[f"{name} {quant}"] = {
                one.name: f"{one.tensor_type.name} {hashlib.sha256(one.data.tobytes()).hexdigest()[:12]}"
                for one in tensors
            }
    return found


@case
def a_feature_cache_holds_the_same_arrays():
    def digests(holder, *more):
        names = ("col", "val", "tok_ptr", "ids", "labels", "roles", "lengths", "splits", *more)
        return {name: hashlib.sha256(getattr(holder, name).numpy().tobytes()).hexdigest()[:12] for name in names}

    cache = trimtab.FeatureCache.open("cache").to("cpu")
    return {
        "arrays": digests(cache, "layer", "feature"),
        "batch": digests(next(cache.batches("train", records=3)), "tokens"),
        "topics": cache.topics,
        "manifest": cache.manifest.model_dump(mode="json"),
        "sums": [float(cache.to_torch().to_dense().sum()), float(cache.to_scipy().sum())],
    }


@case
def a_feature_cache_trains_a_probe():
    result = command("features probe cache --model dense --sae sae --out new-probe")
    return {name: topic["tokens"] for name, topic in result["topics"].items()}


@case
def a_probe_finds_the_same_topics():
    options = {"probe": "probe", "model": "dense", "sae": "sae", "text": "the river stone finds a quiet lamp seven"}
    return trimtab.features_tag(trimtab.FeaturesTagOptions(**options)).model_dump(mode="json")


@case
def a_decider_answers_the_same_in_each_form():
    request = json.loads(Path("data/requests.jsonl").read_text().splitlines()[0])
    forms = ("decider", "decider.gguf", "bundle")
    return {one: steady(trimtab.open_decider(trimtab.DeciderOptions(decider=one, threads=1))(request)) for one in forms}


@case
def device_rows_run_and_are_judged_the_same():
    ran = command("device run bundle --data rows --threads 1 --out new-results.json")
    judged = {one: command(f"gate decider {one} --data rows") for one in ("results.json", "new-results.json", "bundle")}
    return steady({"run": ran} | judged, "out")


@case
def a_bundle_finds_its_checkpoint_and_gives_the_same_rows():
    result = command("device rows bundle --data data/requests.jsonl --out new-rows")
    return steady(result, "out") | {"rows": read_json("new-rows/rows_L64.json")}


@case
def routes_answer_the_same():
    """The model's template prints no date, so these answers are the same on any day."""
    paths = {path: (path, None) for path in ("/health", "/v1/models", "/v1/models/F16.gguf")}
    answers = served("gguf/F16.gguf", paths | REQUESTS, toploc_verification=True, toploc_verification_topk=4)
    chunks = answers.pop("stream")  # how much text is in each chunk depends on timing
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    return steady(answers | {"stream": {"first": chunks[0], "text": text, "last": chunks[-1]}}, "day")


@case
def a_deciders_route_answers_the_same():
    request = json.loads(Path("data/requests.jsonl").read_text().splitlines()[0])
    return steady(served("decider.gguf", {"answer": ("/v1/systemone", request), "health": ("/health", None)}))


@case
def proofs_have_the_same_bytes():
    bits = np.random.RandomState(0).randint(0x3000, 0x4000, (4, 64)).astype(np.uint16)
    proof = trimtab.proofs.build_proof(bits, 16)
    return {"proof": proof.hex(), "check": vars(trimtab.proofs.check_proof(bits ^ 1, proof))}
