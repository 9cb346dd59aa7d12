"""Measures activation sparsity on random Q4_0 layers of Llama-3-8B's shape, against the dense engine. Prints JSON."""

import argparse
import statistics
import tempfile
from pathlib import Path

import gguf
import numpy as np
from runs import report

from trimtab.data.rows import Row
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy import LossyThresholds
from trimtab.engine.lossy_config import PROJECTIONS, LossyConfig
from trimtab.engine.model import Engine
from trimtab.engine.tuning.measuring import TuningSample, speedup, tally_of
from trimtab.formats.gguf.header import read_gguf

THREADS = 2
TOKENS = 96
LAYERS = 4
HIDDEN = 4096
NEURONS = 14336
HEADS = 32
KV_HEADS = 8
VOCABULARY = 256
KEYS = HIDDEN // HEADS * KV_HEADS
MATRICES = {"attn_q": (HIDDEN, HIDDEN), "attn_k": (KEYS, HIDDEN), "attn_v": (KEYS, HIDDEN)}
MATRICES |= {"attn_output": (HIDDEN, HIDDEN), "ffn_down": (HIDDEN, NEURONS)}
MATRICES |= dict.fromkeys(("ffn_gate", "ffn_up"), (NEURONS, HIDDEN))


def generate(path: Path) -> None:
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")

    def matrix(name: str, rows: int, inputs: int) -> None:
        blocks = random.integers(0, 256, (rows, inputs // 32, 18), np.uint8)
        blocks.view(np.float16)[..., 0] = random.choice([-1, 1], blocks.shape[:2]) / (4.6 * inputs**0.5)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    writer.add_block_count(LAYERS)
    writer.add_context_length(1024)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(NEURONS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(list(map(str, range(VOCABULARY))))
    matrix("token_embd", VOCABULARY, HIDDEN)
    for name in "output_norm", *(f"blk.{layer}.{kind}_norm" for layer in range(LAYERS) for kind in ("attn", "ffn")):
        writer.add_tensor(f"{name}.weight", np.ones(HIDDEN, np.float32))
    for layer in range(LAYERS):
        for name, shape in MATRICES.items():
            matrix(f"blk.{layer}.{name}", *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--percents", nargs="+", type=int, default=[25, 40, 50, 65, 80])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "layers.gguf"
        generate(file)
        dense, engine = (Engine(GgufModel(read_gguf(file)), THREADS, sparse=sparse) for sparse in (False, True))
    first, second = (
        [TuningSample(Row((), ()), ids[:16], ids[16:])]
        for ids in np.random.default_rng(1).integers(VOCABULARY, size=(2, 16 + TOKENS)).tolist()
    )
    calibration = tally_of(engine, first).calibration()
    for percent in args.percents:
        config = LossyConfig(**{f"{name}_sparsity": percent / 100 for name in PROJECTIONS})
        lossy = LossyThresholds(LAYERS, config, calibration)
        work = tally_of(engine, second, lossy).work()
        measured = {name: round(statistics.mean(layer.sparsity[name] for layer in work), 3) for name in PROJECTIONS}
        report(percent=percent, ratio=speedup(dense, engine, second, lossy, TOKENS), measured=measured)


if __name__ == "__main__":
    main()
