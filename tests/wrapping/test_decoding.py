"""Decode steps over a static cache, as replays of a CUDA graph."""

import pytest
import torch
import transformers
from support import assert_same_bits
from tiny_models import TEXT, build, llama, padded, prompt
from torch._dynamo.utils import counters

from bi_compile import wrap
from bi_compile.wrapping.capture import HostWatch

pytestmark = pytest.mark.gpu


def generate(model, lengths=(9, 30), **arguments):
    torch.manual_seed(0)
    settings = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    settings["max_time"] = 1e6  # which takes transformers' loop
    result = model.generate(**padded([*map(prompt, lengths)]), **settings | arguments)
    return result.logits, result.hidden_states or ()


@pytest.fixture
def replays(monkeypatch):
    found, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (found.append(1), replay(graph))[1])
    counters.clear()
    return found


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compile", [None, True])
def test_replayed_steps_have_the_bits_of_plain_ones(replays, compile, grad_mode):
    model, asked = llama(torch.bfloat16, num_hidden_layers=3), [(9, 30), (5,), (9, 30), (40, 2, 7)]
    want = [generate(wrap(model, compile=False), lengths, output_hidden_states=True) for lengths in asked]
    wrap(model, compile=compile)
    with grad_mode():
        got = [generate(model, each, output_hidden_states=True, cache_implementation="static") for each in asked]
    assert_same_bits(got, want)
    assert len(replays) >= 5 * len(asked)
    assert counters["stats"]["unique_graphs"] == (1 if compile else 0)


def test_a_users_hook_sees_every_step():
    model, seen = wrap(llama(torch.bfloat16)), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1))
    generate(model, cache_implementation="static")
    assert len(seen) == 8


def test_a_cache_that_counts_in_python_is_not_replayed(replays):
    model = wrap(build("mistral", torch.bfloat16, **TEXT, num_key_value_heads=2, sliding_window=12))
    want = generate(model, (9, 4), cache_implementation="static", disable_compile=True)
    assert_same_bits(generate(model, (9, 4), cache_implementation="static"), want)
    assert not replays


def test_a_step_that_reads_a_value_on_the_host_is_not_captured(replays):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = wrap(llama(torch.bfloat16, rope_parameters=rope))
    assert_same_bits(generate(model, cache_implementation="static"), generate(model))
    assert not replays


def test_experts_and_a_cache_of_the_users_own_are_replayed(replays):
    experts = {"num_key_value_heads": 2, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = wrap(build("qwen3_moe", torch.bfloat16, **TEXT | experts))
    assert_same_bits(generate(model, past_key_values=transformers.StaticCache(model.config, 64)), generate(model))
    assert replays


def test_captures_share_their_memory():
    model = wrap(llama(torch.bfloat16))
    reserved = [(generate(model, cache_implementation="static"), torch.cuda.memory_reserved())[1] for _ in range(8)]
    assert reserved[-1] == reserved[2]


@pytest.mark.parametrize(("step", "needs_host"), [
    (lambda x: x.sum().item(), True),
    (lambda x: x.tolist(), True),
    (lambda x: x[x > 0], True),
    (lambda x: x[[0, 1]], True),
    (lambda x: x + torch.tensor(1.0, device="cuda"), True),
    (lambda x: x[torch.arange(2, device="cuda")] * 2.5, False),
    (lambda x: x.__setitem__(slice(1), 0), False),
    (lambda x: torch.tensor(1.0).cuda(), True),
    (lambda x: torch.where(x > 0, torch.tensor(0.0), x), True),
])  # fmt: skip
def test_the_host_is_noticed(step, needs_host):
    x = torch.randn(4, device="cuda")
    with HostWatch() as watch:
        step(x)
    assert watch.needs_host == needs_host
