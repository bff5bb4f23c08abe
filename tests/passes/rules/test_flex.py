"""FlexAttention: Inductor's pinned template on a GPU, and our products and softmax on a CPU."""

import functools

import pytest
import torch
from support import DEVICE, assert_close_to, assert_same_bits, compiled, compiled_on_gpu, dtypes, mixed, rewritten
from torch._inductor.kernel.flex.common import load_flex_template
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

SLOPES = torch.tensor([0.5, 0.1, 0.02, 0.004], device=DEVICE)


def capped_alibi(score, batch, head, query, key):
    return 20 * torch.tanh(score / 20) - SLOPES[head] * (query - key)


def heads(batch, length, dtype, dim=64):
    return [mixed(batch, length, count, dim, dtype=dtype).transpose(1, 2) for count in (4, 2, 2)]


def causal_up_to(lengths, queries, keys, skipped=0):
    """`skipped` is the place of the first query."""
    lengths, skipped = torch.tensor(lengths, device=DEVICE), torch.tensor(skipped, device=DEVICE)

    def visible(batch, head, query, key):
        return (key <= query + skipped) & (key < lengths[batch]) & (query + skipped < lengths[batch])

    return create_block_mask(visible, len(lengths), None, queries, keys, device=DEVICE)


def textbook(q, k, v, score_mod, visible):
    k, v = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = q.double() @ k.mT / q.shape[-1] ** 0.5
    places = torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in scores.shape), indexing="ij")
    return score_mod(scores, *places).masked_fill(~visible, -torch.inf).softmax(-1) @ v


def attend(q, k, v, blocks, score_mod=capped_alibi):
    return flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)


@dtypes(torch.bfloat16, torch.float32)
def test_a_sample_ignores_the_batch_and_right_padding(dtype):
    q, k, v = heads(3, 512, dtype)
    alone = [x[1:2, :, :450].clone() for x in (q, k, v)]
    want = compiled_on_gpu(attend)(*alone, causal_up_to([450], 450, 450))
    assert_same_bits(compiled_on_gpu(attend)(q, k, v, causal_up_to([512, 450, 7], 512, 512))[1:2, :, :450], want)
    causal = torch.ones(450, 450, dtype=torch.bool, device=DEVICE).tril()
    assert_close_to(want, textbook(*alone, capped_alibi, causal), 1 if dtype.itemsize == 2 else 8)


@dtypes(torch.bfloat16, torch.float32)
def test_decode_equals_prefill_with_a_captured_bias(dtype):
    (q, k, v), bias = heads(2, 333, dtype, dim=128), mixed(333, 333, dtype=dtype)

    def biased(q, k, v, blocks, bias):
        """The logsumexp is in float32, and so shows what a rounding to bfloat16 would hide."""
        arguments = {"block_mask": blocks, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        out, extra = flex_attention(q, k, v, lambda score, b, h, query, key: score + bias[query, key], **arguments)
        return torch.cat([out * 1.7, extra.lse[..., None]], -1)

    prefill = q, k, v, causal_up_to([333, 333], 333, 333), bias
    step = q[:1, :, 255:256], k[:1, :, :256], v[:1, :, :256], causal_up_to([256], 1, 256, skipped=255)
    start = *(x[:1, :, :256] for x in (q, k, v)), causal_up_to([256], 256, 256), bias[:256, :256].clone()

    run = compiled_on_gpu(biased, dynamic=False)
    want = run(*prefill)[:1, :, :256]
    assert_same_bits(run(*step, bias[255:256, :256].clone()), want[:, :, 255:])
    assert_same_bits(run(*start), want)


@pytest.mark.parametrize("block_size", [32, 128])  # Hopper's tiles under 64 rows use the instruction of older GPUs
def test_a_mask_that_is_read_equals_none(block_size):
    def blocks(visible, keys):
        return create_block_mask(visible, None, None, 100, keys, device=DEVICE, BLOCK_SIZE=block_size)

    (q, k, v), real = heads(1, 100, torch.bfloat16), torch.arange(100, device=DEVICE) < 90
    run = compiled_on_gpu(attend)
    padded = run(q, k, v, blocks(lambda batch, head, query, key: real[key], 100))
    assert_same_bits(padded, run(q, k[:, :, :90], v[:, :, :90], blocks(lambda batch, head, query, key: key >= 0, 90)))


def test_a_narrow_bias_equals_a_wide_one_when_it_is_learnt_and_expanded():
    def biased(q, k, v, bias):
        bias = bias.expand(len(q), 4, -1, -1)
        return attend(q, k, v, None, lambda score, *place: score + bias[place])

    inputs, bias = heads(2, 100, torch.float32), mixed(100, 100, dtype=torch.bfloat16)
    run = compiled_on_gpu(biased)
    assert_same_bits(run(*inputs, torch.nn.Parameter(bias)), run(*inputs, bias.float()))


def test_the_template_of_this_torch_has_the_one_sum_that_we_replace():
    source = "".join(map(load_flex_template, ("flex_attention", "utilities", "common")))
    assert source.count("tl.sum(") == source.count("tl.sum(p, 1)") == 1


def test_a_cpu_ignores_left_padding_and_other_documents():
    q, k, v = (x.cpu() for x in heads(1, 100, torch.float32))
    documents = torch.arange(100) >= 37
    blocks = create_block_mask(lambda b, h, query, key: documents[query] == documents[key], 1, 1, 100, 100, "cpu")
    run = rewritten(functools.partial(attend, score_mod=lambda score, *_: score.tanh()))
    assert_same_bits(run(q, k, v, blocks)[:, :, 37:], run(*(x[:, :, 37:] for x in (q, k, v)), None))


def test_heads_that_the_template_cannot_take():
    inputs, run = heads(3, 20, torch.float32, dim=8), compiled_on_gpu(attend)
    assert_close_to(run(*inputs, None), textbook(*inputs, capped_alibi, torch.tensor(True, device=DEVICE)), 8)


def test_blocks_that_are_not_listed_are_not_seen():
    q, k, v = heads(1, 64, torch.float32)
    counts, indices = (torch.tensor([[each]], dtype=torch.int32, device=DEVICE) for each in ([1, 2], [[1, 0], [1, 0]]))
    visible = torch.ones(64, 64, dtype=torch.bool, device=DEVICE)
    visible[:32, :32] = False
    got = compiled_on_gpu(attend)(q, k, v, BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=32))
    assert_close_to(got, textbook(q, k, v, capped_alibi, visible), 8)


@pytest.mark.slow
def test_through_inductor_without_a_mask_with_the_logsumexp():
    def merged(q, k, v):
        out, extra = flex_attention(q, k, v, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out.transpose(1, 2).view(len(q), -1, 256), extra.lse

    inputs, function = heads(5, 37, torch.float32), compiled(merged, dynamic=True)
    torch.testing.assert_close(function(*inputs), merged(*inputs))
    assert_same_bits(function(*(x[3:] for x in inputs)), [each[3:] for each in function(*inputs)])


@pytest.mark.gpu
def test_a_model_with_gradients_runs_forward_and_names_the_backward():
    q, k, v = heads(2, 40, torch.bfloat16)
    want = compiled(attend)(q, k, v, None)
    with torch.enable_grad():
        out = compiled(attend)(q.requires_grad_(), k, v, None)
        assert_same_bits(out.detach(), want)
        with pytest.raises(RuntimeError, match="flex_attention_backward has no batch-invariant form"):
            out.sum().backward()
