"""Runs an export in a real Ollama, from its Modelfile, beside `trimtab serve`. Prints JSON lines.

    PYTHONPATH=. python benchmarks/in_ollama.py MODEL --tool-chats tool-chats.jsonl --work FOLDER

OLLAMA names the program. `tool_chats.py` writes the chats. A reply is right if it makes just the logged calls.
"""

import argparse
import json
import os
from pathlib import Path

from runs import report

import trimtab
from tests.support.ollama import serve_ollama
from tests.support.servers import serving

THREADS = len(os.sched_getaffinity(0))
MAX_TOKENS = 128
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Answer in one word."), ("user", "What colour is grass?")],
    [("user", "My name is a secret."), ("assistant", "I will keep it so."), ("user", "Say goodbye.")],
]


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def compare(ollama, server, messages, tools=None):
    """Return both replies, from the endpoint that is OpenAI's."""
    body = {"model": "model", "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
    if tools:
        body["tools"] = tools
    return ollama.post("/v1/chat/completions", **body), server.json("/v1/chat/completions", body)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tool-chats", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    file = args.work / f"{Path(args.model).name}.gguf"
    if not file.exists():
        trimtab.export(trimtab.ExportOptions(model=args.model, out=file))
    modelfile = file.with_suffix(".threads")
    modelfile.write_text(f"{file.with_suffix('.Modelfile').read_text()}PARAMETER num_thread {THREADS}\n")

    with serve_ollama(args.work.resolve()) as ollama, serving(file, threads=THREADS) as server:
        ollama.create("model", modelfile)
        for chat in CHATS:
            replies = compare(ollama, server, [{"role": role, "content": text} for role, text in chat])
            report(
                prompt_tokens=[reply["usage"]["prompt_tokens"] for reply in replies],
                finish_reasons=[reply["choices"][0]["finish_reason"] for reply in replies],
                answers=[reply["choices"][0]["message"]["content"] for reply in replies],
            )
        if not args.tool_chats:
            return
        right = {"ollama": 0, "trimtab": 0}
        same_lengths = 0
        for chat in map(json.loads, args.tool_chats.read_text().splitlines()[: args.count]):
            *asked, expected = chat["messages"]
            replies = compare(ollama, server, asked, chat["tools"])
            same_lengths += len({reply["usage"]["prompt_tokens"] for reply in replies}) == 1
            for name, reply in zip(right, replies, strict=True):
                right[name] += calls_of(reply["choices"][0]["message"]) == calls_of(expected)
        report(chats=args.count, same_prompt_lengths=same_lengths, **right)


if __name__ == "__main__":
    main()
