"""One graph for prefill and decode with either cache, and the blocks that need the cache itself."""

import copy
import inspect
import itertools
import sys
import types
import warnings

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits, mixed, slow
from tiny_models import TEXT, build, graphs, llama, padded, prompt
from torch._dynamo.utils import counters
from transformers.cache_utils import DynamicLayer

from bi_compile import wrap
from bi_compile.passes import pipeline
from bi_compile.wrapping.hugging_face import preallocated

CACHES = {
    "dynamic": lambda model: transformers.DynamicCache(config=model.config),
    "static": lambda model: transformers.StaticCache(model.config, 24),
}


@pytest.fixture(autouse=True)
def quiet_graphs(with_our_pointwise, monkeypatch):
    monkeypatch.setattr(preallocated, "DEVICES", {DEVICE})
    counters.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def steps(model, cache, ends=(5, 6, 10, 11)):
    """The logits of a prefill, a token, a chunk and a token, and all that the cache holds after each."""
    torch.manual_seed(0)
    inputs, seen = padded([prompt(11), prompt(8)]), []
    for start, end in zip((0, *ends), ends, strict=False):
        ids, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
        seen.append(model(ids, attention_mask=mask, past_key_values=cache).logits)
        seen.append(copy.deepcopy([vars(layer) for layer in cache.layers]))
    return seen


def assert_as_eager(model, make_cache=CACHES["dynamic"]):
    want, got = (steps(wrap(model, compile=compile), make_cache(model)) for compile in (False, True))
    assert_same_bits(got[::2], want[::2])
    for ours, theirs in zip(itertools.chain(*got[1::2]), itertools.chain(*want[1::2]), strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            assert torch.equal(ours[name], value) if isinstance(value, torch.Tensor) else ours[name] == value


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_one_graph_leaves_either_cache_as_its_own_update_does(grad_mode):
    model = llama(num_hidden_layers=2)
    with grad_mode():
        for make_cache in CACHES.values():
            assert_as_eager(model, make_cache)
    assert graphs() == 1


def test_earlier_keys_that_the_user_holds_do_not_change():
    model = wrap(llama(num_hidden_layers=2), compile=True)
    model(prompt(6)[None], past_key_values=(cache := CACHES["dynamic"](model)))
    held = cache.layers[1].keys
    before = held.clone()
    cache.crop(-3)
    model(prompt(2)[None], past_key_values=cache)
    assert_same_bits(held, before)
    assert cache.get_seq_length() == 5


@pytest.mark.parametrize("cache", ["dynamic", slow("static")])
def test_keys_of_another_shape_than_the_configuration_suggests(cache):
    sizes = {"num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 2}
    model = build("qwen3", **TEXT | sizes)
    model.config.num_key_value_heads = 4
    assert_as_eager(model, CACHES[cache])
    assert graphs()


def test_a_block_that_asks_the_cache_for_its_length():
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size_mlp": 64}
    dense = {"moe_layers": [], "no_rope_layers": [0, 0], "floor_scale": 2}  # the scale follows that length
    assert_as_eager(build("llama4_text", **TEXT | sizes | dense))
    assert graphs()


def test_attention_without_groups_of_heads():
    assert_as_eager(build("gpt2", **TEXT | {"num_hidden_layers": 2}))
    assert graphs() == 1


@pytest.mark.parametrize("devices", [{DEVICE}, set()])
def test_keys_and_values_that_are_interleaved_in_one_pool(monkeypatch, devices):
    def make_cache(model):
        (cache := CACHES["static"](model)).early_initialization(2, 2, 32, torch.float32, DEVICE)
        pool = torch.zeros(2, 2, 2, 2, 24, 32, device=DEVICE).transpose(1, 2)
        for layer, pair in zip(cache.layers, pool, strict=True):
            layer.keys, layer.values = pair
        return cache

    monkeypatch.setattr(preallocated, "DEVICES", devices)
    assert_as_eager(llama(num_hidden_layers=2), make_cache)


def test_a_bad_call_costs_no_graph():
    model = wrap(llama(num_hidden_layers=2), compile=True)
    steps(model, cache := CACHES["dynamic"](model), ends=(5,))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(prompt(1)[None], attention_mask=torch.ones(1, 6, dtype=torch.long, device=DEVICE), past_key_values=cache)
    steps(model, CACHES["dynamic"](model))
    assert graphs() == 1


@pytest.mark.parametrize("name", ["kernels.hooks", "profile"])
def test_a_hook_sees_the_new_keys_whatever_its_module_is_called(monkeypatch, tmp_path, name):
    source = "def scaled_by_length(cache):\n    return lambda _, __, y: y * cache.layers[0].keys.shape[2]\n"
    module = types.ModuleType(name)
    module.__file__ = str(tmp_path / "hooks.py")
    exec(compile(source, module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(sys.modules, "kernels", types.ModuleType("kernels"))

    def logits(is_compiled):
        steps(wrap(model, compile=False), cache := CACHES["dynamic"](model), ends=(2,))
        with model.model.layers[0].mlp.register_forward_hook(module.scaled_by_length(cache)):
            return wrap(model, compile=is_compiled)(ids, past_key_values=cache).logits

    model, ids = llama(num_hidden_layers=2), prompt(6).view(2, 3)
    assert_same_bits(logits(True), logits(False))
    assert graphs()


def test_a_users_hook_is_given_the_cache_itself():
    model, seen = wrap(llama(num_hidden_layers=2), compile=True), {}

    def hook(_, __, kwargs):
        seen["is_dynamic"] = any(isinstance(each, kind) for each in kwargs.values())

    kind = transformers.DynamicCache
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    steps(model, CACHES["dynamic"](model), ends=(5,))
    assert seen["is_dynamic"] and graphs()


def test_a_replaced_update_is_called(monkeypatch):
    stock = DynamicLayer.update
    monkeypatch.setattr(DynamicLayer, "update", lambda layer, keys, values, *_, **__: stock(layer, keys * 2, values))
    assert_as_eager(llama(num_hidden_layers=2))


def test_without_a_mask_one_query_does_not_share_the_graph_of_several():
    def outputs(model):
        cache, layer = CACHES["dynamic"](model), model.model.layers[0]
        name = "cache" if "cache" in inspect.signature(type(layer).forward).parameters else "past_key_values"
        return [layer(x, position_embeddings=(x[..., :32].cos(), x[..., :32].sin()), **{name: cache}) for x in given]

    model, given = llama(num_hidden_layers=2), [mixed(3, 5, 128), mixed(3, 1, 128)]
    assert_same_bits(*(outputs(wrap(model, compile=compile)) for compile in (True, False)))
    assert graphs() == 2


@pytest.mark.parametrize("first", [(9,), slow((7, 30, 12))])
def test_one_graph_serves_all_of_generate(first):
    model = llama(num_hidden_layers=2)
    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    settings["max_time"] = 1e6  # which takes transformers' loop
    for lengths, cache in itertools.product([first, (1,), (6, 6), (40, 3, 5)], CACHES):
        inputs = padded([*map(prompt, lengths)]) | settings | {"cache_implementation": cache}
        assert_same_bits(*(wrap(model, compile=compile).generate(**inputs).logits for compile in (True, False)))
    assert graphs() == 1


@pytest.mark.slow
def test_inductor_writes_to_the_room(monkeypatch):
    monkeypatch.setattr("bi_compile.backend.compile_graph", pipeline.compile_graph)
    model = llama(torch.bfloat16, num_hidden_layers=2)
    for make_cache in CACHES.values():
        assert_as_eager(model, make_cache)
    assert graphs() == 1
