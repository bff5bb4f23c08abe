"""Hugging Face models with random weights, as one graph."""

import pytest
import torch
from support import DEVICE, assert_same_bits, changed, compiled
from tiny_models import llama
from torch._dynamo.utils import counters


def batch(rows=3, length=90, padding=21):
    """The last row is padded on its left."""
    positions = torch.arange(length, device=DEVICE).repeat(rows, 1)
    positions[-1] -= padding
    ids = torch.randint(500, (rows, length), device=DEVICE)
    return {"input_ids": ids, "attention_mask": (positions >= 0).long(), "position_ids": positions.clamp(min=0)}


def test_llama_alone_padded_and_decoded():
    model, together = llama(torch.bfloat16), batch()
    alone = {name: x[-1:, 21:].clone() for name, x in together.items()}

    def ways(run):
        prompt = run(**{name: x[:, :-1].clone() for name, x in alone.items()})
        last = {name: x if name == "attention_mask" else x[:, -1:].clone() for name, x in alone.items()}
        decoded = run(**last, past_key_values=prompt.past_key_values).logits
        return torch.cat([prompt.logits, decoded], 1)[0], run(**together).logits[-1, 21:]

    assert_same_bits(*ways(compiled(model)))
    assert changed(*ways(model.float())) > 0


@pytest.mark.gpu
def test_cuda_graphs_of_both_kinds_give_the_plain_bits():
    model, inputs = llama(torch.bfloat16), batch()
    plain, trees = compiled(model), compiled(model, mode="reduce-overhead")
    plain(**inputs, use_cache=False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = plain(**inputs, use_cache=False).logits
    counters.clear()
    for padding in (0, 5, 70, 33):
        for name, x in batch(padding=padding).items():
            inputs[name].copy_(x)
        graph.replay()
        want = plain(**inputs, use_cache=False).logits
        assert_same_bits(replayed, want)
        assert_same_bits(trees(**inputs, use_cache=False).logits, want)
    assert counters["inductor"]["cudagraph_skips"] == 0
