"""Measures memory against depth, tokens and size, and a plain cut against `cp`, on generated FP8 models.

`parquet` measures memory against the size of a data file. Prints JSON lines.
`large` and `copy` need 25 GB of disk in the folder that they work in.
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from runs import Run, peak_bytes, python, report

# Layers, hidden size, experts and their width.
SMALL = (2, 256, 16, 256)
DEEP = (20, 256, 16, 256)
LARGE = (6, 2048, 320, 1024)
COPY_ROUNDS = 3
PARQUET_ROWS = 50_000  # of 2,000 characters, so that even the smaller file fills the sample of records
READ_DATA = "import sys; from trimtab.data.files import read_data; read_data(sys.argv[1:])"


def generated(work: Path, sizes: tuple[int, ...]) -> Path:
    folder = work / "x".join(map(str, sizes))
    if not folder.exists():
        python(Path(__file__).with_name("generate.py"), folder, *sizes)
    return folder


def halve(folder: Path, *flags: object) -> Run:
    shutil.rmtree(folder / "out", ignore_errors=True)
    os.sync()
    return python(
        "-m", "trimtab", "shrink", folder / "model", "--experts", "50%", "--out", folder / "out", "--json", *flags
    )


def gigabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9


def growth(work: Path) -> None:
    """Measure peak memory against depth and tokens, under a budget so small that even the first run spills."""
    peaks = []
    for sizes, tokens in ((SMALL, 16_384), (DEEP, 16_384), (SMALL, 163_840)):
        folder = generated(work, sizes)
        peaks.append(
            halve(
                folder, "--data", folder / "text.txt", "--tokens", tokens, "--force", "--state-memory", "50MB"
            ).peak_bytes
        )
        report(work="growth", layers=sizes[0], tokens=tokens, peak_bytes=peaks[-1], ratio=peaks[-1] / peaks[0])


def large(work: Path) -> None:
    folder = generated(work, LARGE)
    run = halve(folder, "--data", folder / "text.txt", "--tokens", 4096, "--force")
    report(work="large", gigabytes=gigabytes(folder / "model"), peak_bytes=run.peak_bytes, seconds=run.seconds)


def copy(work: Path) -> None:
    """Time the whole command, imports included, against `cp`. Both read what the page cache holds."""
    folder = generated(work, LARGE)
    ratios = []
    for _ in range(COPY_ROUNDS):
        run = halve(folder, "--observations", folder / "observations.pt", "--score", "reap", "--no-repair")
        os.sync()
        started = time.monotonic()
        subprocess.run(["cp", "-r", folder / "out", folder / "copy"], check=True)
        seconds = time.monotonic() - started
        ratios.append(run.seconds / seconds)
        report(
            work="copy",
            gigabytes=gigabytes(folder / "out"),
            seconds=run.seconds,
            cp_seconds=seconds,
            peak_bytes=run.peak_bytes,
        )
        shutil.rmtree(folder / "copy")
    report(work="copy", median_ratio=statistics.median(ratios))


def parquet(work: Path) -> None:
    """Measure the peak memory of reading a Parquet file, and one ten times as large, in small row groups and in one."""
    import pyarrow
    from pyarrow.parquet import write_table

    rng = random.Random(0)
    path = work / "texts.parquet"
    for group_rows in (1000, 10 * PARQUET_ROWS):
        peaks = []
        for rows in (PARQUET_ROWS, 10 * PARQUET_ROWS):
            texts = pyarrow.array((rng.randbytes(1000).hex() for _ in range(rows)), pyarrow.string(), size=rows)
            write_table(pyarrow.table({"text": texts}), path, row_group_size=group_rows)
            del texts
            peaks.append(peak_bytes("-c", READ_DATA, path))
            sizes = {"bytes": path.stat().st_size, "group_rows": min(group_rows, rows)}
            report(work="parquet", **sizes, peak_bytes=peaks[-1], ratio=peaks[-1] / peaks[0])
    path.unlink()


def main() -> None:
    parts = {part.__name__: part for part in (growth, large, copy, parquet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--keep-in", type=Path, help="a folder in which to leave the models, and to find them again")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.parts:
            parts[name](args.keep_in or Path(scratch))


if __name__ == "__main__":
    main()
