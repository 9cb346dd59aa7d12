"""The order and the headings in which `--help` and the docs list commands and flags."""

from collections.abc import Collection, Iterator

# The command `a b` is the function `trimtab.a_b`, which takes `trimtab.ABOptions`.
COMMAND_SECTIONS = {
    "Make a model": {
        "shrink": "Quantize and prune a model to a size, for your data.",
        "export": "Quantize a checkpoint to a GGUF, or export a decider to LiteRT.",
        "gate": "Measure what a model lost: its KL divergence and its accuracy.",
        "train": "Fine-tune with LoRA, or distil into a pruned model.",
        "observe": "Save a model's pruning statistics, for shrink to reuse.",
    },
    "Run a model": {
        "run": "Answer one prompt.",
        "chat": "Chat in the terminal. Ctrl-C stops an answer, and Ctrl-D leaves.",
        "serve": "Serve OpenAI's API, or a decider's requests.",
        "verify": "Check by its receipt that this model wrote a response.",
    },
    "Make it fit and run faster": {
        "fit": "Estimate a model's memory and speed on this machine.",
        "bench": "Measure prefill speed, decoding speed and peak memory.",
        "tune": "Trade some accuracy for decoding speed, within a limit.",
        "route": "Fit a rule that sends a small model's hard prompts to a large one.",
        "cache": "Show what trimtab's cache holds, or clear it.",
    },
    "Study features with sparse autoencoders": {
        "features train": "Train a TopK SAE for each of some layers.",
        "features cache": "Store each token's strongest features, with its label.",
        "features probe": "Train a topic tagger on cached features.",
        "features tag": "Show the topics that a probe finds in new text.",
        "features audit": "List the features that faded in a pruned model.",
    },
    "Ship a decider, which chooses among options": {
        "decide train": "Train a decider on labelled requests.",
        "decide ask": "Answer requests with a decider.",
        "decide eval": "Measure a decider's accuracy and calibration.",
        "device rows": "Write test inputs and expected results for a phone.",
        "device run": "Run and time those inputs here, as a phone's app would.",
    },
}
COMMANDS = {name: summary for section in COMMAND_SECTIONS.values() for name, summary in section.items()}
COMMAND_GROUPS = {
    "features": "Train sparse autoencoders, cache their features, probe them, and audit a pruned model.",
    "decide": "Train a model to choose among options, ask it, and measure it.",
    "device": "Check that a phone computes what the desktop did.",
}

Sections = dict[str, str]  # under each heading, its options' names with spaces between

# A flag stands under the first heading that has it: its command's first ones, its last ones, and then the shared ones.
FIRST: dict[str, Sections] = {
    "shrink": {
        "Essentials": "data size out effort to",
        "Other targets": "scheme memory context keep experts neurons layers vocabulary no_prune q2_0 dry_run",
        "What else a GGUF holds": "drop_vision drop_mtp",
    },
    "export": {"Essentials": "quant size data out"},
    "gate": {"Essentials": "data task against out", "Features that faded": "sae layers width l0"},
    "train": {"Essentials": "data out teacher adapter"},
    "route": {"Essentials": "data out task max_drop"},
    "tune": {"Essentials": "data out max_kl"},
    "run": {"Essentials": "prompt system temperature max_tokens"},
    "chat": {"Essentials": "system temperature max_tokens"},
    "serve": {"Essentials": "host port api_key parallel", "Who may call": "no_api_key allowed_host cors_origin"},
}
SHARED: Sections = {
    "The gate": "max_kl max_drop task problems max_tokens reasoning_effort judge judge_model generate examples force",
    "Reading the data": "holdout tokens field prompt_field answer_field sequence_length encoding",
    "The model": "revision base",
    "This machine": "device state_memory threads context kv_cache no_mmap",
    "Speed": "draft exact sparsity skip_layers max_skip_rate skip_experts shortlist",
    "Printing": "details json help",
}
LAST: dict[str, Sections] = {
    "shrink": {
        "Checkpoints for other runtimes": "keep_mtp pad_to",
        "REAP's files": "observations reference balance_groups",
        "Ablations": "score no_repair protect",
    },
}


def flag_sections(command: str, flags: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each heading with its flags. Those that no heading has come right after the command's first ones."""
    shared = dict(SHARED)
    if "task" not in flags:  # then it has no gate, and a flag such as `max_tokens` is its own
        del shared["The gate"]
    unplaced = list(flags)

    def place(sections: Sections) -> dict[str, list[str]]:
        placed = {}
        for heading, names in sections.items():
            placed[heading] = [name for name in names.split() if name in unplaced]
            for name in placed[heading]:
                unplaced.remove(name)
        return placed

    first = place(FIRST.get(command, {}))
    last = place(LAST.get(command, {}))
    middle = place(shared)
    for heading, names in (first | {"Options": unplaced} | middle | last).items():
        if names:
            yield heading, names
