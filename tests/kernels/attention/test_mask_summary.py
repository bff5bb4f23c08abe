import pytest
import torch

from bi_compile.kernels.attention.mask_summary import additive_mask, summarize_mask


def masks(rows, keys):
    row, key = torch.arange(keys - rows, keys)[:, None], torch.arange(keys)
    causal, padding = key <= row, key >= 5
    kinds = (
        causal & padding,
        causal & (key > row - 7) & padding,
        key >= row,
        torch.rand(rows, keys) < 0.5,
        key < 0 * row,
    )
    return torch.stack(kinds)[:, None]


@pytest.mark.parametrize("rows, keys", [(1, 30), (23, 30), (1030, 1100)])
@pytest.mark.parametrize("is_boolean", [True, False])
def test_the_kernels_summarize_a_mask_as_a_graph_does(triton_device, rows, keys, is_boolean):
    from bi_compile.kernels.attention import mask_gpu

    boolean = masks(rows, keys)[: 2 if rows > 1000 else None].to(triton_device)
    additive = additive_mask(boolean, torch.float16)
    mask = (
        boolean
        if is_boolean
        else additive.index_fill_(3, torch.tensor(20, device=triton_device), -3).mT.contiguous().mT
    )
    summary, made = mask.new_empty((*mask.shape[:3], 4), dtype=torch.int32), torch.empty_like(additive)
    for launch in mask_gpu.plan(summary, made if is_boolean else None, mask):
        launch.run(mask.device)
    assert torch.equal(summary, summarize_mask(additive))
    assert not is_boolean or torch.equal(made, additive)
