"""Silences, in a stock model, what a cut removed. It shares no code with trimtab."""

import torch


def mask(stock, kept, small):
    """Mask `stock` in place. From `small`, the cut model, only hash tables are taken: they have no masked form."""
    by_index = {layer["layer"]: (layer, new) for layer, new in zip(kept, layers_of(small), strict=True)}
    for index, layer in enumerate(layers_of(stock)):
        if index not in by_index:
            layer.register_forward_hook(lambda _, inputs, output: inputs[0])
            continue
        choice, new = by_index[index]
        mlp = mlp_of(layer)
        if hasattr(mlp, "experts"):
            mask_experts(mlp, choice, mlp_of(new))
        elif choice["neurons"]:
            down = first_of(mlp, "c_proj", "down_proj", "w2", "output_linear").weight
            keep_columns(down.T if hasattr(mlp, "c_proj") else down, choice["neurons"][0])
    return stock


def layers_of(model):
    decoder = model.get_decoder()
    return first_of(getattr(decoder, "model", decoder), "h", "layers")


def mlp_of(layer):
    if hasattr(layer, "experts"):
        return layer
    return first_of(layer, "block_sparse_moe", "feed_forward", "mlp", "shared_mlp", "mixer")


def first_of(module, *names):
    return next(found for name in names if (found := getattr(module, name, None)) is not None)


def keep_columns(matrix, columns):
    matrix[:, sorted(set(range(matrix.shape[1])) - set(columns))] = 0


def mask_experts(mlp, choice, new):
    downs = mlp.experts.down_proj.mT if getattr(mlp.experts, "is_transposed", True) else mlp.experts.down_proj
    experts = choice["experts"] or list(range(len(downs)))
    for expert, columns in zip(experts, choice["neurons"] or [], strict=False):
        keep_columns(downs[expert], columns)
    if choice["shared_neurons"]:
        keep_columns(first_of(mlp, "shared_experts", "shared_expert").down_proj.weight, choice["shared_neurons"])

    router = getattr(mlp, "router", None) or mlp.gate
    gone = sorted(set(range(len(downs))) - set(experts))
    if hasattr(router, "tid2eid"):
        assert all(len(set(row)) == len(row) for row in new.gate.tid2eid.tolist())
        table = torch.tensor(experts)[new.gate.tid2eid]
        stayed = torch.isin(router.tid2eid, torch.tensor(experts))
        assert torch.equal(table[stayed], router.tid2eid[stayed])
        router.tid2eid.copy_(table)
    for name, tensor in mlp.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            tensor[..., gone] = -1e9
    router = getattr(router, "proj", router)
    # One more input, always 1, lets the stock router's own code see a logit of minus infinity.
    barred = torch.zeros(len(downs), 1).index_fill(0, torch.tensor(gone, dtype=torch.long), -1e9)
    router.weight.data = torch.cat([router.weight, barred], 1)
    router.hidden_dim = router.weight.shape[1]
    router.register_forward_pre_hook(
        lambda _, inputs: (torch.nn.functional.pad(inputs[0], (0, 1), value=1), *inputs[1:])
    )
