"""`shrink --to gguf` at several sizes, beside llama-quantize's presets and a grid of named cuts.

    python benchmarks/frontier.py MODEL --sizes 300MB 430MB --presets IQ2_M IQ3_XXS --grid "--experts 16" \\
        --calibration data/gsm8k-calibration.jsonl --heldout data/gsm8k-heldout.jsonl --solve 200 \\
        --llama-cpp FOLDER --work FOLDER --chart frontier.svg

The grid's cuts are made at the first size. Files and scores that are already in the work folder are not made again.
"""

import argparse
import json
import math
from pathlib import Path

from quantize import add_flags, make, rival
from runs import referee, report

COLOURS = {"trimtab": "#2f74c0", "llama-quantize with an importance matrix": "#d9730d"}


def score(args, file, solve):
    kept = file.with_suffix(f".{args.heldout[0].stem}.json")
    if not kept.exists():
        [line] = referee(args.model, [file], args.heldout[0], solve)
        kept.write_text(json.dumps({key: line.get(key) for key in ("bytes", "kl", "solved")}))
    figures = json.loads(kept.read_text())
    report(file=file.name, **figures)
    return figures


def chart(series):
    """Return an SVG of KL against size, with the problems solved beside each file that answered them."""
    sizes, kls = ([point[key] for points in series for point in points] for key in ("bytes", "kl"))
    left = 0.9 * min(sizes)
    right = 1.05 * max(sizes)
    low = min(kls) / 1.5
    high = 1.5 * max(kls)

    def place(size, kl):
        return round(60 + 520 * (size - left) / (right - left)), round(290 - 240 * math.log(kl / low, high / low))

    marks = ['<rect width="600" height="335" fill="white"/><text x="290" y="328">size in MB</text>']
    marks.append('<text transform="translate(14 200) rotate(-90)">KL in nats</text>')
    for kl in (step * 10.0**power for power in range(-4, 2) for step in (1, 3) if low < step * 10.0**power < high):
        y = place(left, kl)[1]
        marks.append(f'<path d="M60 {y}H580" stroke="#ddd"/><text x="54" y="{y + 4}" text-anchor="end">{kl:g}</text>')
    step = 10 ** math.floor(math.log10(right - left))
    for size in range(math.ceil(left / step) * step, int(right), step):
        marks.append(f'<text x="{place(size, low)[0]}" y="308" text-anchor="middle">{size / 1e6:g}</text>')
    for row, ((name, colour), points) in enumerate(zip(COLOURS.items(), series, strict=True)):
        places = [place(point["bytes"], point["kl"]) for point in points]
        line = " ".join(f"{x},{y}" for x, y in sorted(places))
        marks.append(f'<g fill="{colour}"><text x="60" y="{18 + 16 * row}" font-weight="bold">{name}</text>')
        marks.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for (x, y), point in zip(places, points, strict=True):
            solved = "" if point["solved"] is None else f"{point['solved']} solved"
            marks.append(f'<circle cx="{x}" cy="{y}" r="4"/><text x="{x + 6}" y="{y - 7}">{solved}</text>')
        marks.append("</g>")
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 600 335" font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *marks, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--sizes", nargs="+", required=True)
    parser.add_argument("--presets", nargs="*", default=[])
    parser.add_argument("--grid", nargs="*", default=[], help="the flags of each named cut, in quotes")
    parser.add_argument("--vocabulary")
    parser.add_argument("--solve", type=int, default=0)
    parser.add_argument("--chart", type=Path)
    add_flags(parser)
    args = parser.parse_args()
    trimming = ("--vocabulary", args.vocabulary) if args.vocabulary else ()
    files = [make(args, "".join((size, *trimming)), "shrink", "--size", size, *trimming) for size in args.sizes]
    ours = [score(args, file, args.solve) for file in files]
    theirs = [score(args, rival(args, preset), args.solve) for preset in args.presets]
    cuts = [
        make(args, "".join([args.sizes[0], *cut]), "shrink", "--size", args.sizes[0], *cut)
        for cut in map(str.split, args.grid)
    ]
    if cuts:
        report(choice_over_best_of_grid=ours[0]["kl"] / min(score(args, file, 0)["kl"] for file in cuts))
    if args.chart:
        args.chart.write_text(chart([ours, theirs]))


if __name__ == "__main__":
    main()
