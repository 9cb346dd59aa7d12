"""Uses of what 3238f32 stored. Each runs in its own copy of those files, and returns plain data."""

import trimtab
from tests.release.usage import CHAT, command, gated, pick, read_json, served, steady

GREEDY = "--temperature 0 --max-tokens 8 --threads 1"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def a_route_sends_the_same_prompts_on():
    prompts = ("river", "stone", "lamp", "seven", "old", "quiet")
    answers = [command(f"run route.json --prompt {prompt} {GREEDY}") for prompt in prompts]
    return {"answers": [pick(answer, "model", "token_ids") for answer in answers]}


@case
def a_served_route_names_its_model():
    answer = served("route.json", {"chat": ("/v1/chat/completions", CHAT)})["chat"]
    return {"model": answer["model"], "text": answer["choices"][0]["message"]["content"]}


@case
def a_shrunk_gguf_passes_its_digest_and_the_gate_leaves_out_what_it_saw():
    return gated("moe", "small.gguf", "data/pairs.jsonl")


@case
def a_checkpoint_with_a_trimmed_vocabulary_gates_and_exports():
    command("export trimmed --quant f16 --out trimmed.gguf")
    return {name: gated("moe", name, "data/pairs.jsonl") for name in ("trimmed", "trimmed.gguf")}


@case
def a_trained_model_and_its_adapter_leave_out_what_they_were_trained_on():
    return {name: gated("dense", name, "data/pairs.jsonl") for name in ("trained", "adapter")}


@case
def observations_give_the_same_selection():
    command("shrink moe --observations observations.safetensors --experts 2 --no-repair --out pruned")
    return pick(read_json("pruned/reap_selection.json"), "kept", "metric")


@case
def a_tuned_gguf_writes_the_same_tokens():
    return steady(command(f"run tuned.gguf --prompt river --seed 1 {GREEDY}"))


@case
def the_cache_counts_what_is_in_it():
    kinds = trimtab.cache(trimtab.CacheOptions()).kinds
    return {kind: kinds[kind].entries for kind in ("exports", "answers", "states")}
