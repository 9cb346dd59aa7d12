import torch
from hypothesis import given
from hypothesis import strategies as st

from trimtab.decider.litert.gptq import HessianFactor, collect_grams, find_codes


@given(st.integers(0, 1000), st.sampled_from([32, 96, 160]))
def test_compensation_equals_solving_again_after_each_column(seed, width):
    torch.manual_seed(seed)
    weights = torch.randn(5, width)
    rows = torch.randn(400, width) @ torch.randn(width, width)
    hessian = HessianFactor.of(rows.T @ rows, 400)
    scales = weights.abs().amax(1) / 7
    codes = find_codes(weights, scales, -8, hessian)
    steps = scales[:, None].expand_as(weights)
    moment = (rows.T @ rows).double()
    moment += (0.01 + 0.3 * width / 400) * moment.diagonal().diag()
    errors = (weights - codes * steps).double()
    for at in (1, width // 2, width - 1):
        done = hessian.perm[:at]
        left = hessian.perm[at:]
        shift = torch.linalg.solve(moment[left][:, left], moment[left][:, done] @ errors[:, done].T)[0]
        wanted = ((weights[:, left[0]] + shift) / steps[:, left[0]]).clamp(-8, 7)
        assert (wanted - codes[:, left[0]]).abs().max() < 0.51


def test_hessians_count_only_the_masked_tokens_of_each_batch():
    module = torch.nn.Linear(3, 1)
    batches = [torch.randn(2, 4, 3), torch.randn(1, 2, 3)]
    masks = [torch.tensor([[False, True, True, True], [False, True, False, False]]), torch.tensor([[True, True]])]
    with collect_grams({"only": module}, masks) as grams:
        for batch in batches:
            module(batch)
    module(batches[0])
    inputs = torch.cat([batches[0][0, 1:], batches[0][1, 1:2], batches[1][0]])
    torch.testing.assert_close(grams["only"], inputs.T @ inputs)
