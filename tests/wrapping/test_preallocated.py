"""One graph for prefill and decode with either cache, and the blocks that need the cache itself."""

import copy
import itertools
import warnings

import pytest
import torch
import transformers
from support import DEVICE, assert_same_bits, mixed
from tiny_models import TEXT, build, llama, padded, prompt
from torch import nn
from torch._dynamo.utils import counters
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from bi_compile import wrap

CACHES = {
    "dynamic": lambda model: transformers.DynamicCache(config=model.config),
    "static": lambda model: transformers.StaticCache(model.config, 24),
}


@pytest.fixture(autouse=True)
def quiet_graphs(with_our_pointwise):
    counters.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


def graphs():
    return counters["stats"]["unique_graphs"]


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


@pytest.mark.parametrize("cache", CACHES)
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


class Twice(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.blocks = nn.ModuleList(Calling(function) for _ in range(2))

    def forward(self, *args):
        return [block(*args) for block in self.blocks]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(self, *args)


@pytest.mark.parametrize("masked", [False, True])
def test_one_query_shares_the_graph_of_several_only_under_a_mask(masked):
    def attend(module, x, *rest):
        return sdpa_attention_forward(module, x.unflatten(2, (2, 8)).transpose(1, 2), *rest)

    model = Twice(attend)
    twin, model = wrap(copy.deepcopy(model), compile=False), wrap(model, compile=True)
    for queries in (5, 1):
        mask = torch.ones(3, 1, queries, 7, dtype=torch.bool, device=DEVICE).triu() if masked else None
        operands = mixed(3, queries, 16), mixed(3, 2, 7, 8), mixed(3, 2, 7, 8), mask
        assert_same_bits(*([out for out, _ in each(*operands)] for each in (model, twin)))
    assert graphs() == (1 if masked else 2)


@pytest.mark.parametrize("shape", [lambda x: (len(x), -1, 4), lambda x: (-1, len(x), 4), lambda x: (len(x), -1)])
def test_a_reshape_that_keeps_the_shape_is_a_view_and_another_is_not(shape):
    def overwrite(_, x):
        y = x.clone().transpose(1, 2)
        y.reshape(shape(y)).zero_()
        return y

    model = wrap(Twice(overwrite), compile=True)
    for x in (mixed(3, 4, 5), mixed(2, 4, 6)):
        assert_same_bits(model(x)[0], overwrite(None, x))
