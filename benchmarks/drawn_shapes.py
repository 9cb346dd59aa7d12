"""Shrinks a model that sees on chats about drawn shapes, and asks it and its F16 about new ones in llama.cpp.

    python benchmarks/drawn_shapes.py HuggingFaceTB/SmolVLM-256M-Instruct 110MB --work FOLDER

LLAMA_CPP names the folder that has bin/llama-mtmd-cli. Files that are already in the work folder are not made again.
"""

import argparse
import itertools
import json
import os
import random
import re
import subprocess
from pathlib import Path

from PIL import Image, ImageDraw
from runs import python, report

COLOURS = ("red", "green", "blue", "yellow")
# Each shape's sides, and the words that count as naming it.
SHAPES = {"circle": (64, "circle|circular"), "square": (4, "square|rectangle"), "triangle": (3, "triangle|triangular")}
QUESTION = "What shape is in this image, and what color is it?"
SECOND_QUESTION = "What color is the shape?"  # which the first answer often leaves out
CANVAS = (512, 256)


def drawn(folder, count, seed):
    """Yield each picture's path, colour and shape."""
    rng = random.Random(seed)
    for number, (colour, shape) in zip(range(count), itertools.cycle(itertools.product(COLOURS, SHAPES))):
        image = Image.new("RGB", CANVAS, "white")
        place = rng.randint(180, 330), rng.randint(115, 140), rng.randint(70, 110)
        ImageDraw.Draw(image).regular_polygon(place, SHAPES[shape][0], fill=colour)
        path = folder / f"{seed}-{number}.png"
        image.save(path)
        yield path, colour, shape


def ask(file, picture):
    """Return the answers about the shape and about the colour, from one chat."""
    program = Path(os.environ["LLAMA_CPP"], "bin/llama-mtmd-cli")
    command = [program, "--model", file, "--mmproj", file.with_name(f"mmproj-{file.name}")]
    command += ["--temp", "0", "--n-predict", "32", "--no-warmup", "--threads", str(len(os.sched_getaffinity(0)))]
    typed = f"/image {picture}\n{QUESTION}\n{SECOND_QUESTION}\n/quit\n"
    shown = subprocess.run(command, input=typed, capture_output=True, text=True, check=True).stdout
    *_, about_shape, about_colour, _ = shown.lower().split("\n> ")
    return about_shape.strip(), about_colour.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("size")
    parser.add_argument("--chats", type=int, default=48)
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)

    data = args.work / "chats.jsonl"
    chats = [{"image": path.name, "question": QUESTION} for path, _, _ in drawn(args.work, args.chats, seed=0)]
    data.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    small = args.work / "small.gguf"
    if not small.exists():
        run = python(
            "-m", "trimtab", "shrink", args.model, "--size", args.size, "--data", data, "--out", small, "--json"
        )
        report(seconds=run.seconds, **{key: run.lines[0][key] for key in ("bytes", "kl", "verdict")})
    whole = args.work / "f16.gguf"
    if not whole.exists():
        python("-m", "trimtab", "export", args.model, "--quant", "f16", "--out", whole, "--json")

    for file in (small, whole):
        colours = 0
        shapes = 0
        for picture, colour, shape in drawn(args.work, args.questions, seed=1):
            about_shape, about_colour = ask(file, picture)
            colours += [name for name in COLOURS if name in about_colour] == [colour]
            shapes += [name for name, (_, words) in SHAPES.items() if re.search(words, about_shape)] == [shape]
            report(file=file.name, drawn=f"{colour} {shape}", answers=[about_shape, about_colour])
        report(file=file.name, bytes=file.stat().st_size, questions=args.questions, colours=colours, shapes=shapes)


if __name__ == "__main__":
    main()
