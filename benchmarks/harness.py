"""Runs stock lm-eval against `trimtab serve` and on its own `hf` back end, from local files. Prints JSON lines.

    pip install 'lm-eval[api]'
    python benchmarks/harness.py HuggingFaceTB/SmolLM2-135M-Instruct --data data/gsm8k-heldout.jsonl

Both tasks are made from the data's first problems: to choose among four numbers, and to continue the answer.
"""

import argparse
import json
import tempfile
from pathlib import Path

import lm_eval
from runs import report

import trimtab

QUESTION = "Question: {{question}}\nAnswer:"
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "number",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 24, "do_sample": False},
    },
}


def write_problems(data: Path, count: int, out: Path) -> None:
    with out.open("w") as file:
        for place, line in enumerate(data.read_text().splitlines()[:count]):
            record = json.loads(line)
            number = int(record["answer"].rpartition("####")[2].replace(",", ""))
            choices = [f"It is {number + offset - place % 4}." for offset in range(4)]
            print(json.dumps(record | {"number": str(number), "choices": choices, "label": place % 4}), file=file)


def samples(problems: Path, back_end: str, **arguments: object) -> dict[str, list]:
    """Return each task's responses, in the order of the problems."""
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(problems)}}, "test_split": "test"}
    tasks = [source | {"task": name, "doc_to_text": QUESTION} | own for name, own in TASKS.items()]
    found = lm_eval.simple_evaluate(back_end, arguments, tasks, device="cpu", bootstrap_iters=0)["samples"]
    return {name: [one for sample in found[name] for one in sample["filtered_resps"]] for name in TASKS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--problems", type=int, default=20)
    args = parser.parse_args()
    ours = {}
    with tempfile.TemporaryDirectory() as folder:
        problems = Path(folder, "problems.jsonl")
        write_problems(args.data, args.problems, problems)

        def ask(url: str) -> None:
            ours.update(samples(problems, "local-completions", base_url=f"{url}/v1/completions", model="any"))

        trimtab.serve(trimtab.ServeOptions(model=args.model, quant="f16", port=0), ask)
        theirs = samples(problems, "hf", pretrained=args.model, dtype="float32")
    pairs = list(zip(ours["choice"], theirs["choice"], strict=True))
    report(
        lm_eval=lm_eval.__version__,
        log_likelihoods=len(pairs),
        mean=sum(other[0] for _, other in pairs) / len(pairs),
        largest_difference=max(abs(one[0] - other[0]) for one, other in pairs),
        same_is_greedy=sum(one[1] == other[1] for one, other in pairs),
        same_generations=sum(map(str.__eq__, ours["generation"], theirs["generation"])),
    )


if __name__ == "__main__":
    main()
