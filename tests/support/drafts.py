"""Gives a tiny model a multi-token prediction head, in its family's layout. transformers makes none."""

import re

import torch

from tests.support.tiny import change_json, read_json, read_tensors, save_model, write_tensors

# For each family: the layers that the head's blocks are copies of, and its other modules.
QWEN = {5: "mtp.layers.0"}, ("mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
NUMBERED = (
    {5: "model.layers.6"},
    [f"model.layers.6.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")],
)
NEMOTRON = (
    {2: "mtp.layers.0", 5: "mtp.layers.1"},
    [f"mtp.layers.{name}" for name in ("0.eh_proj", "0.enorm", "0.hnorm", "1.final_layernorm")],
)
DRAFTING = {"qwen3_5": QWEN, "qwen3_5_moe": QWEN, "qwen3_next": QWEN, "glm4_moe": NUMBERED, "deepseek_v3": NUMBERED}
DRAFTING["nemotron_h-routed"] = NEMOTRON


def save_drafting(name, folder):
    blocks, (join, *norms) = DRAFTING[name]
    tensors = read_tensors(save_model(name, folder))
    for key, tensor in list(tensors.items()):
        found = re.search(r"\.layers\.(\d)\.", key)
        if found and int(found[1]) in blocks and "visual" not in key:
            tensors[f"{blocks[int(found[1])]}.{key[found.end() :]}"] = tensor + 0.02 * torch.randn_like(tensor)
    tensors[f"{join}.weight"] = 0.1 * torch.randn(32, 64)
    tensors |= {f"{norm}.weight": torch.rand(32) for norm in norms}
    write_tensors(folder, tensors)
    counts = {"mtp_num_hidden_layers" if name.startswith("qwen") else "num_nextn_predict_layers": 1}
    text = read_json(folder).get("text_config")
    change_json(folder, {"text_config": text | counts} if text else counts)
    (folder / "has-draft-head").touch()
    return folder
