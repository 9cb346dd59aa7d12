"""Downloads the benchmarks' public data, and writes it in the shapes that they read. Needs the `datasets` extra.

gsm8k     gsm8k-{calibration,heldout}.jsonl, from GSM8K (Cobbe et al., OpenAI; MIT)
wikitext  wikitext2-{calibration,heldout}.txt, from WikiText-2 (Merity et al., Salesforce; CC BY-SA)
topics    topics.jsonl and decisions-{train,test}.jsonl: passages of those two and of UD English-EWT
          (Silveira et al.; CC BY-SA 4.0), which this script labels with their kind of source
"""

import argparse
import json
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from datasets import load_dataset

EWT = "https://raw.githubusercontent.com/UniversalDependencies/UD_English-EWT/r2.15/en_ewt-ud-{}.conllu"
EWT_GENRES = {"reviews": "review", "answers": "forum", "weblog": "blog"}
TOPICS = {
    "math": "a maths word problem",
    "encyclopedia": "an encyclopedia article",
    "review": "a customer review",
    "forum": "a post on a question-and-answer site",
    "blog": "a blog post",
}
PASSAGES_PER_TOPIC = 240

Record = dict[str, Any]
Passage = tuple[str, str]  # topic, text


def gsm8k_problems(split: str) -> list[Record]:
    rows = load_dataset("openai/gsm8k", "main", split=split)
    return [{"question": row["question"], "answer": row["answer"]} for row in rows]


def wikitext_lines(split: str) -> list[str]:
    """Return the lines of the original file. The hub's copy stores its blank ones as empty strings."""
    return [row["text"] or " \n" for row in load_dataset("Salesforce/wikitext", "wikitext-2-v1", split=split)]


def wikitext_sentences(split: str) -> Iterator[Passage]:
    """Yield the sentences that have no unknown word, with their punctuation closed up so that it is no giveaway."""
    for line in wikitext_lines(split):
        for sentence in re.split(r"(?<= \.) ", line.strip()):
            if sentence.endswith(".") and "<unk>" not in sentence:
                yield "encyclopedia", re.sub(r" @(.)@ | ([,.;:)'])|(\() ", r"\1\2\3", sentence)


def ewt_sentences(split: str) -> Iterator[Passage]:
    """Yield the treebank's sentences. In CoNLL-U each follows its id, which starts with its genre."""
    topic = None
    for row in load_dataset("text", data_files=EWT.format(split), split="train"):
        key, _, value = row["text"].partition(" = ")
        if key == "# sent_id":
            topic = EWT_GENRES.get(value.partition("-")[0])
        elif key == "# text" and topic:
            yield topic, value


def sample_passages(split: str, rng: random.Random) -> list[Passage]:
    """Return a shuffled sample of every topic for `train` or `test`, in one range of lengths."""
    pool = [("math", problem["question"]) for problem in gsm8k_problems(split)]
    pool += wikitext_sentences("validation" if split == "train" else "test")
    pool += ewt_sentences("dev" if split == "train" else "test")
    pool = [(topic, text) for topic, text in dict.fromkeys(pool) if 8 <= len(text.split()) <= 45]
    rng.shuffle(pool)
    sample = [passage for topic in TOPICS for passage in [p for p in pool if p[0] == topic][:PASSAGES_PER_TOPIC]]
    return rng.sample(sample, len(sample))


def tagged_chats(passages: list[Passage], split: str) -> Iterator[Record]:
    """Yield a chat for every four passages: one in the prompt and three in the response, each inside its tag."""
    tagged = [f"<{topic}>{text}</{topic}>" for topic, text in passages]
    for start in range(0, len(tagged) - 3, 4):
        prompt = f"Repeat a few passages. Start after this one: {tagged[start]}"
        yield {"split": split, "record": {"prompt": prompt, "response": " ".join(tagged[start + 1 : start + 4])}}


def decision_request(topic: str, text: str, rng: random.Random) -> Record:
    """Return a request that asks for the passage's source, and whether it is a named one, as it is half the time."""
    criteria = dict(rng.sample(list(TOPICS.items()), len(TOPICS)))
    named = topic if rng.random() < 0.5 else rng.choice([other for other in TOPICS if other != topic])
    which = {"type": "choice", "instructions": "Where does this passage come from?", "criteria": criteria}
    whether = {"type": "noul", "instructions": f"Is this passage from {TOPICS[named]}?"}
    return {"state": text, "questions": {"source": which | {"label": topic}, "is": whether | {"label": named == topic}}}


def json_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def gsm8k() -> dict[str, str]:
    return {
        "gsm8k-calibration.jsonl": json_lines(gsm8k_problems("train")[:1500]),
        "gsm8k-heldout.jsonl": json_lines(gsm8k_problems("test")[:300]),
    }


def wikitext() -> dict[str, str]:
    return {
        "wikitext2-calibration.txt": "".join(wikitext_lines("validation")[:2088]),
        "wikitext2-heldout.txt": "".join(wikitext_lines("test")[:432]),
    }


def topics() -> dict[str, str]:
    rng = random.Random(0)
    files = {"topics.jsonl": ""}
    for split in ("train", "test"):
        passages = sample_passages(split, rng)
        files["topics.jsonl"] += json_lines(tagged_chats(passages, split))
        files[f"decisions-{split}.jsonl"] = json_lines(decision_request(*passage, rng) for passage in passages)
    return files


def main() -> None:
    makers = {maker.__name__: maker for maker in (gsm8k, wikitext, topics)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where to write; files that are already there are kept")
    parser.add_argument("sets", nargs="+", choices=makers)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.sets:
        for file, text in makers[name]().items():
            path = args.folder / file
            if path.exists():
                print(f"Kept {path}")
            else:
                path.write_bytes(text.encode())
                print(f"Wrote {path}")


if __name__ == "__main__":
    main()
