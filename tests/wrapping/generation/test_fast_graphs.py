"""The fast loop's compiled blocks and CUDA graphs."""

import gc
import re
import types

import pytest
import torch
import transformers
from fast_loop import KEPT, SAMPLING, assert_as_plain, batch
from support import DEVICE, assert_same_bits, slow
from tiny_models import WINDOWED, build, llama, padded, prompt, wrap
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

from bi_compile.wrapping import budget, capture
from bi_compile.wrapping.generation import inputs, loop, runner, served
from bi_compile.wrapping.generation.allocation import allocate_like
from bi_compile.wrapping.generation.choice import Choice
from bi_compile.wrapping.generation.scheduler import Limits
from bi_compile.wrapping.hugging_face import written_out
from bi_compile.wrapping.regions import MISS, Region


def logits(model, lengths, steps=6, **settings):
    torch.manual_seed(1)
    given = padded([prompt(length) for length in lengths]) | {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(**given, max_new_tokens=steps, **settings).logits


def gemma(attention):
    return build("gemma3_text", torch.bfloat16, **WINDOWED, attn_implementation=attention.split()[0])


@pytest.fixture(params=["sdpa", "eager", "eager on gathered keys"])
def attention(request, monkeypatch):
    if "gathered" in request.param:
        monkeypatch.setattr(written_out, "is_ours", lambda *_: False)
    return request.param


@pytest.fixture
def captures(monkeypatch):
    """Without a GPU, a replay is another call with the arguments that were captured."""

    def imitated(call, *_):
        def replay():
            results[:] = call()

        return types.SimpleNamespace(replay=replay, pool=None, growth=2**20), (results := [])

    if DEVICE == "cpu":
        try_out = served.try_out
        monkeypatch.setattr(served, "try_out", lambda *x: try_out(*x)._replace(can_be_captured=True))
        monkeypatch.setattr(
            capture.HostWatch, "__torch_dispatch__", lambda _, call, __, args, named: call(*args, **named)
        )
        for name in ("current_stream", "graph_pool_handle"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    made, captured = [], imitated if DEVICE == "cpu" else runner.captured
    monkeypatch.setattr(runner, "captured", lambda *arguments: made.append(1) or captured(*arguments))
    return made


@pytest.mark.parametrize("order", [1, slow(-1)])
def test_one_graph_serves_all_layers_and_sizes(request, order):
    if DEVICE == "cpu":
        request.getfixturevalue("with_our_pointwise")
    model, sizes = llama(torch.bfloat16, num_hidden_layers=3), [(1,), (7, 30, 12), (9,), (70, 3, 1, 5, 64)][::order]
    want = [logits(wrap(model, compile=False), each, disable_compile=True) for each in sizes]
    counters.clear()
    wrap(model)
    assert_same_bits([logits(model, each) for each in sizes], want)
    assert counters["stats"]["unique_graphs"] == (2 if DEVICE == "cpu" else 1)


def test_the_graphs_of_layers_with_two_pools(request, monkeypatch, caplog, attention):
    if DEVICE == "cpu":
        request.getfixturevalue("with_our_pointwise")
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(40, 8, 4))
    model, sizes = gemma(attention), [(1,), (130, 9), (5,), (70, 3, 200)]
    want = [logits(wrap(model, compile=False), each, disable_compile=True) for each in sizes]
    counters.clear()
    wrap(model)
    with caplog.at_level("INFO", "bi_compile"):
        assert_same_bits([logits(model, each) for each in sizes], want)
    assert "without compiling" not in caplog.text
    assert 0 < counters["stats"]["unique_graphs"] <= (4 if "gathered" in attention else 2)  # a single tile has its own


def test_replays_of_padded_steps(monkeypatch, captures, attention):
    model = wrap(gemma(attention), compile=False)
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(24, 8, 4))
    assert_same_bits(logits(model, (120, 3, 50), 20), logits(model, (120, 3, 50), 20, disable_compile=True))
    assert 1 < len(captures) < 10


def test_a_replay_chooses_as_its_own_call_asks(monkeypatch, captures):
    monkeypatch.setattr(loop, "RUNS_AHEAD", {DEVICE})
    model, prompts = wrap(llama(torch.bfloat16), compile=False), padded([prompt(size) for size in (9, 4, 2)])
    sampling = {"do_sample": True, "seed": [1, 2, 3], "top_k": 0, "eos_token_id": [*range(20)], "min_new_tokens": 3}
    changes = [{}, {"seed": [4, 5, 6]}, {"min_new_tokens": 9}, {"eos_token_id": [*range(30, 60)]}, {"top_k": 3}]
    changes += [{"temperature": 0.1}, {"do_sample": False, "top_k": None}, {"repetition_penalty": 2.0}]
    changes += [{"repetition_penalty": 0.5}, {"no_repeat_ngram_size": 1}, {"typical_p": 0.2}, {"typical_p": 0.6}]
    changes += [{"suppress_tokens": [*range(first, 500, 2)]} for first in (20, 21)]
    changes += [{name: each} for name in ("eta_cutoff", "epsilon_cutoff") for each in (0.002, 0.9)]
    for change in changes * 2:
        given = prompts | sampling | change | {"max_new_tokens": 12}
        assert torch.equal(model.generate(**given), model.generate(**given, disable_compile=True)), change
    assert captures


EVERYTHING = SAMPLING | {"seed": 3, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "suppress_tokens": [4, 999]}
EVERYTHING |= {"typical_p": 0.9, "eta_cutoff": 1e-3, "epsilon_cutoff": 1e-4, "min_p": 0.01, "min_new_tokens": 3}
EVERYTHING |= {"renormalize_logits": True, "remove_invalid_values": True, "eos_token_id": [5]}


def test_the_graph_holds_every_processor_and_gives_the_scores(monkeypatch, steps, captures):
    monkeypatch.setattr(inputs, "LEAST_HISTORY", 16)  # which the rows outgrow
    model, given = wrap(llama(torch.bfloat16), compile=False), batch(9, 4, 1)
    assert_as_plain(model, steps, given, **EVERYTHING, max_new_tokens=40)
    assert len(captures) >= 3
    given |= EVERYTHING | KEPT | {"min_new_tokens": 40, "max_new_tokens": 40}
    calls, choose = [], Choice.__call__
    monkeypatch.setattr(Choice, "__call__", lambda *x: calls.append(1) or choose(*x))
    model.generate(**given)
    assert DEVICE == "cpu" or len(calls) <= 2 * 4  # each size is run and captured once, of 40 steps


def test_graphs_that_hold_much_memory_do_not_outlast_their_call(monkeypatch, captures):
    model = wrap(llama(torch.bfloat16), compile=False)
    for most, is_kept in ((2**30, True), (0, False)):
        monkeypatch.setattr(runner, "MOST_BYTES_KEPT", most)
        logits(model, (9, 4))
        assert bool(vars(model.generate)["served"].idle[0].records) == is_kept


@pytest.mark.gpu
def test_a_processor_that_reads_on_the_host_is_not_captured(monkeypatch, steps, captures):
    monkeypatch.setattr(transformers.LogitNormalization, "__call__", lambda _, __, x: x - x.amax().item() * 0)
    assert_as_plain(wrap(llama(torch.bfloat16), compile=False), steps, batch(9, 4), renormalize_logits=True)
    assert not captures


def test_a_block_keeps_its_graph_in_the_state_of_a_capture(request):
    if DEVICE == "cpu":
        request.getfixturevalue("with_our_pointwise")
    model = wrap(llama(torch.bfloat16))
    want = logits(model, (9, 4))
    counters.clear()
    with capture._without_cached_casts():
        assert not torch.is_autocast_cache_enabled()
        assert_same_bits(logits(model, (9, 4)), want)
    assert not counters["stats"]["unique_graphs"] and torch.is_autocast_cache_enabled()


def test_a_capture_shares_no_cast_with_the_code_around_it():
    """accelerate's autocast, inside the caller's, switches the cache on again."""
    layer, x = torch.nn.Linear(1, 1, bias=False, device=DEVICE), torch.ones(1, 1, device=DEVICE)
    forward = torch.autocast(DEVICE, torch.bfloat16)(layer.forward)

    def with_weight(value):
        layer.weight.fill_(value)
        return forward(x).item()

    with torch.autocast(DEVICE, torch.bfloat16):
        assert with_weight(1) == with_weight(2) == 1
        with capture._without_cached_casts():
            assert with_weight(3) == 3
        assert with_weight(4) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static", "output_hidden_states": True}])
def test_a_capture_holds_the_compiled_blocks(monkeypatch, autocast, settings):
    model, run, served_by_graphs = wrap(llama(torch.bfloat16)), Region.run_existing, []

    def watched(*call):
        result = run(*call)
        if torch.cuda.is_current_stream_capturing():
            served_by_graphs.append(result is not MISS)
        return result

    monkeypatch.setattr(Region, "run_existing", watched)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        logits(model, (9, 4), **settings)
    assert served_by_graphs and all(served_by_graphs)


@pytest.mark.gpu
def test_each_generated_kernel_of_a_step_starts_early_and_waits_first():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("no dependent launch")
    code = "".join(run_and_get_code(logits, wrap(llama(torch.bfloat16)), (9, 4))[1])
    heads = re.findall(r"def triton_\w+\(.*\n.*num_programs.*\n.*gdc_launch_dependents.*\n.*gdc_wait", code)
    assert len(heads) == code.count("'launch_pdl': True") == code.count("def triton_") > 0


@pytest.mark.gpu
def test_a_later_call_replays_the_graphs_of_an_earlier_one(captures):
    model = wrap(llama(torch.bfloat16), compile=False)
    want = logits(model, (9, 4, 2), disable_compile=True)
    for _ in range(4):
        assert_same_bits(logits(model, (9, 4, 2)), want)
    assert captures
    captures.clear()
    assert_same_bits(logits(model, (9, 4, 2)), want)
    assert not captures


def test_the_pages_of_a_small_cache_lie_together_and_do_not_overlap():
    likes = [torch.empty(3, 5, dtype=dtype, device="meta") for dtype in (torch.bfloat16, torch.float32)]
    first, second = allocate_like(likes, torch.device(DEVICE))
    assert (first.fill_(1).sum(), second.fill_(2).sum(), first.sum()) == (15, 30, 15)
    assert (second.data_ptr() - first.data_ptr(), second.dtype, second.storage_offset()) == (512, torch.float32, 0)


@pytest.mark.gpu
def test_the_blocks_are_compiled_in_the_middle_of_the_replays(monkeypatch, captures):
    model = wrap(llama(torch.bfloat16), compile=None)
    want = logits(model, (9, 4), 30, disable_compile=True)
    monkeypatch.setattr(runner, "ASKS_AFTER", 0)
    monkeypatch.setattr(budget.Price, "is_met_by", lambda *_: bool(captures))
    counters.clear()
    assert_same_bits(logits(model, (9, 4), 30), want)
    assert counters["stats"]["unique_graphs"] == 1 and len(captures) == 2


@pytest.mark.gpu
def test_a_large_call_gives_its_memory_back():
    model = wrap(llama(torch.bfloat16), compile=False)
    logits(model, (3,))
    before = torch.cuda.memory_allocated()
    logits(model, (200,) * 100)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_a_model_that_is_collected_during_a_capture_does_not_end_it(captures):
    models, x = [wrap(llama(torch.bfloat16), compile=False)], torch.zeros(1, device=DEVICE)
    logits(models[0], (3,))
    assert captures
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        models.clear()
        gc.collect()
        x += 1
    graph.replay()
    assert x.item() == 1
