"""A mask that several graphs are given is summarized once."""

import pytest
import torch
from support import assert_same_bits
from tiny_models import llama, padded, prompt

from bi_compile import wrap
from bi_compile.kernels.attention import shared_masks
from bi_compile.wrapping.resuming import setting


def test_a_summary_is_shared_until_its_mask_is_written_to():
    mask, other, made = torch.ones(2, 1, 3, 5), torch.ones(2, 1, 3, 5), []

    def count_after(*masks):
        for each in masks:
            shared_masks.summarized(each, torch.float32, lambda *_: made.append(1))
        return len(made)

    with setting(shared_masks.current, shared := shared_masks.SharedMasks()):
        shared.add(mask)
        assert count_after(mask, mask.detach(), mask[:]) == 1
        assert count_after(mask[:, :, :2], other, other) == 4
        assert count_after(mask[0].zero_()[None], mask, mask) == 6
    assert count_after(mask) == 7


@pytest.mark.gpu
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_the_blocks_of_a_model_share_a_summary(monkeypatch, grad_mode):
    from bi_compile.kernels.attention import mask_gpu

    model, inputs = llama(torch.bfloat16, num_hidden_layers=4), padded([prompt(9), prompt(40)])
    want, made, summarize = wrap(model, compile=False)(**inputs).logits, [], mask_gpu.summarized
    with grad_mode():
        wrap(model, compile=True)(**inputs)
        monkeypatch.setattr(mask_gpu, "summarized", lambda *given: (made.append(1), summarize(*given))[1])
        assert_same_bits(model(**inputs).logits, want)
    assert len(made) == 1
