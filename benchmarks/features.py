"""Measures `features cache` with ten random 16,384-wide SAEs: its speed against a plain loop, and its memory."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from runs import peak_bytes, report
from safetensors.torch import load_file, save_file
from transformers import AutoModel

import trimtab
from trimtab.layerwise.loading import open_model

LAYERS = range(16, 26)
WIDTH = 16_384
L0 = 32
TOP_K = 150


def write_saes(model: str, kind: str, folder: Path) -> None:
    """Write random SAEs. JumpReLU's thresholds are set for about the same L0 as TopK's."""
    stock = AutoModel.from_pretrained(model, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    ids = open_model(model, "cpu").tokenizer.encode(json.__doc__)[:512]
    states = stock(torch.tensor([ids]), output_hidden_states=True).hidden_states
    for layer in LAYERS:
        x = states[layer + 1][0, 1:]
        weight = torch.randn(x.shape[1], WIDTH, generator=generator) / x.shape[1] ** 0.5
        threshold = ((x - x.mean(0)) @ weight).topk(L0).values[:, -1].mean().repeat(WIDTH)
        tensors = {"W_enc": weight, "W_dec": weight.T.contiguous(), "b_enc": torch.zeros(WIDTH), "b_dec": x.mean(0)}
        inner = folder / str(layer)
        inner.mkdir(parents=True)
        save_file(tensors | ({"threshold": threshold} if kind == "jumprelu" else {}), inner / "sae_weights.safetensors")
        config = {"architecture": kind, "k": L0, "hook_name": f"blocks.{layer}.hook_resid_post"}
        (inner / "cfg.json").write_text(json.dumps(config))


def plain_loop(model: str, saes: Path, records: list[torch.Tensor]) -> list:
    """Encode given token ids in our precision. The loop runs no LM head, and neither measures nor stores anything."""
    stock = AutoModel.from_pretrained(model, dtype=open_model(model, "cpu").layerwise.dtype)
    kept = []
    weights = {layer: load_file(saes / f"{layer}/sae_weights.safetensors") for layer in LAYERS}
    for ids in records:
        states = stock(ids[None].long(), output_hidden_states=True, use_cache=False).hidden_states
        for layer, sae in weights.items():
            dense = torch.addmm(sae["b_enc"], states[layer + 1][0].float() - sae["b_dec"], sae["W_enc"])
            kept.append((dense * (dense > sae["threshold"])).topk(TOP_K) if "threshold" in sae else dense.topk(L0))
    return kept


def first_records(args, count: int, work: Path) -> Path:
    path = work / f"{count}.jsonl"
    path.write_bytes(b"\n".join(args.data.read_bytes().splitlines()[:count]))
    return path


def speed(args, work: Path) -> None:
    for kind in ("jumprelu", "topk"):
        saes = work / kind
        write_saes(args.model, kind, saes)
        started = time.perf_counter()
        data = first_records(args, args.records, work)
        options = trimtab.FeaturesCacheOptions(model=args.model, sae=saes, data=data, out=work / f"{kind}-cache")
        cache = trimtab.FeatureCache.open(trimtab.features_cache(options).out)
        ours = time.perf_counter() - started
        plain_loop(args.model, saes, cache.ids.split(cache.lengths.tolist()))
        peer = time.perf_counter() - started - ours
        report(work=kind, ratio=peer / ours, tokens=len(cache.ids), seconds=ours, peer_seconds=peer)


def memory(args, work: Path) -> None:
    saes = work / "saes"
    write_saes(args.model, "topk", saes)
    for count in (args.records // 4, args.records // 4 * 10):
        flags = "--sae", saes, "--data", first_records(args, count, work), "--out", work / str(count), "--json"
        peak = peak_bytes("-m", "trimtab", "features", "cache", args.model, *flags)
        report(work="memory", tokens=trimtab.FeatureCache.open(work / str(count)).manifest.tokens, peak_bytes=peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines")
    parser.add_argument("--records", type=int, default=220)
    parser.add_argument("--work", nargs="+", required=True, choices=("speed", "memory"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        for name in args.work:
            {"speed": speed, "memory": memory}[name](args, Path(work))


if __name__ == "__main__":
    main()
