"""Random SAEs in each format, and tagged text."""

import json
import random

import torch
from safetensors.torch import save_file

TOPICS = {"stones": ["river", "stone", "old", "under"], "lamps": ["lamp", "counts", "seven", "quiet"]}


def tagged(count, seed=0):
    rng = random.Random(seed)

    def passage():
        name = rng.choice(list(TOPICS))
        return f"<{name}>{' '.join(rng.choices(TOPICS[name], k=rng.randint(3, 8)))}</{name}>"

    return [{"prompt": f"the {passage()}", "response": f"{passage()} finds a {passage()}"} for _ in range(count)]


def random_tensors(inputs=32, features=256, seed=0):
    draw = torch.Generator().manual_seed(seed)
    shapes = {"W_enc": (inputs, features), "W_dec": (features, inputs), "b_enc": (features,), "b_dec": (inputs,)}
    tensors = {name: torch.randn(shape, generator=draw) / 4 for name, shape in shapes.items()}
    return tensors | {"threshold": 1 + torch.rand(features, generator=draw)}


def save_saelens(folder, hook, tensors=None, **config):
    folder.mkdir(parents=True)
    save_file(tensors or random_tensors(), folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"architecture": "jumprelu", "metadata": {"hook_name": hook}} | config))
    return folder


def dense(fired, tokens, features):
    return torch.zeros(tokens, features).index_put((fired.token, fired.feature), fired.value)
