"""Checks `--task tool` against marking the same prompts through `llama-server --jinja`, and the verdicts that follow.

    python benchmarks/verdict.py ibm-granite/granite-4.0-350m --llama-cpp .tools/llama.cpp --work FOLDER

Each file is exported under the default limits, with the chats of `tool_chats.py` as its holdout. The server's marks use
none of trimtab's parsing or marking.
"""

import argparse
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
from runs import report
from tool_chats import tool_chats

import trimtab
from trimtab.data.files import read_data
from trimtab.data.splits import distinct
from trimtab.evaluate.problems import choose_records
from trimtab.evaluate.tasks import Task

MAX_TOKENS = 96


@contextmanager
def llama_server(folder, file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [folder / "bin/llama-server", "--model", file, "--jinja", "--ctx-size", "2048", "--parallel", "1"]
    command += ["--threads", os.environ.get("OMP_NUM_THREADS", "-1")]
    server = subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        while server.poll() is None:
            with suppress(openai.APIError):
                client.models.list()
                break
            time.sleep(1)
        yield client
    finally:
        server.kill()
        server.wait()


def is_right_in_server(client, record):
    try:
        reply = client.chat.completions.create(
            model="any", messages=record.prompt, tools=record.tools, temperature=0, max_tokens=MAX_TOKENS
        )
        calls = reply.choices[0].message.tool_calls or []
        given = [{"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in calls]
    except (openai.InternalServerError, ValueError):  # it could not parse a call that the model began
        return False
    return given == [call["function"] for call in record.answer.get("tool_calls", [])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--quants", nargs="+", default=["q8_0", "q3_k_s", "q2_k"])
    parser.add_argument("--problems", type=int, default=100)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    data = args.work / "tool-chats.jsonl"
    data.write_text("".join(json.dumps(chat) + "\n" for chat in tool_chats(300)))
    records = choose_records(distinct(read_data([str(data)])), Task("tool"), args.problems)

    for quant in args.quants:
        options = {"holdout": data, "task": "tool", "problems": args.problems, "max_tokens": MAX_TOKENS, "force": True}
        result = trimtab.export(
            trimtab.ExportOptions(model=args.model, quant=quant, out=args.work / f"{quant}.gguf", **options)
        )
        with llama_server(args.llama_cpp, result.out) as client:
            right_in_server = sum(is_right_in_server(client, record) for record in records)
        report(
            quant=quant,
            problems=result.task.problems,
            right_in_original=result.task.solved,
            right=round(result.task.candidate * result.task.problems),
            right_in_llama_server=right_in_server,
            kl=result.kl,
            verdict=result.verdict,
            reasons=result.reasons,
        )


if __name__ == "__main__":
    main()
