"""A wrapped model in the hands of others: copies and replicas, accelerate, a replaced `forward`, loops that yield."""

import asyncio
import base64
import copy
import functools
import inspect
import pickle
import types
import zlib

import accelerate
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module
from packaging.version import Version
from support import DEVICE, assert_same_bits, changed, mixed
from tiny_models import llama, padded, prompt, run_uncompiled, said, wrap
from torch import nn
from torch._dynamo.utils import counters
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack

from bi_compile import is_batch_invariant_mode_enabled, set_batch_invariant_mode, unwrap


@pytest.fixture
def graphs(monkeypatch):
    """Grows with each run of a graph of ours."""
    runs = []

    def compile_graph(module, *_):
        return lambda *inputs: (runs.append(module), module(*inputs))[1]

    monkeypatch.setattr("bi_compile.backend.compile_graph", compile_graph)
    counters.clear()
    return runs


class Scaled(nn.Module):
    def __init__(self, features=8):
        super().__init__()
        self.layer, self.scale = nn.Linear(features, 8, device=DEVICE), 1

    def forward(self, x):
        return self.layer(x) * self.scale

    def encode(self, x):
        return (x * self.scale).sum(1)


def replica(module):
    """As `torch.nn.parallel.replicate` makes one, which needs a GPU. Its weights are doubled."""
    twin = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(twin, name, replica(child))
    for name, parameter in module._parameters.items():
        setattr(twin, name, parameter if parameter is None else parameter * 2)
    return twin


def unpickled(model):
    return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))


@pytest.mark.parametrize("wrapped", [
    wrap,
    lambda model: (wrap(model.layer), model)[1],
    lambda model: wrap(nn.DataParallel(model)).module,
    lambda model: unpickled(wrap(model)),
], ids=["model", "layer", "parallel", "pickle"])  # fmt: skip
def test_a_replica_runs_its_own_weights_in_one_graph(graphs, wrapped):
    model, x = Scaled(), mixed(4, 8)
    want, model = model(x) * 2, wrapped(model)
    for _ in range(2):
        twin = replica(model)
        assert_same_bits([twin(x), twin.forward(x), twin.layer(x)], [want] * 3)
    assert len(graphs) == 6
    assert counters["stats"]["unique_graphs"] <= 2


def test_the_replicas_of_a_model_with_an_inner_one_share_a_graph(graphs):
    model, x = wrap(nn.Sequential(wrap(Scaled()))), mixed(4, 8)
    for scale in (2, 3):
        twin = replica(model)
        twin[0].layer.bias.fill_(scale)
        twin[0].layer.weight.zero_()
        assert (twin(x) == scale).all()
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("parallel", [
    lambda model: nn.DataParallel(wrap(model), [0, 0]),
    lambda model: wrap(nn.DataParallel(model, [0, 0]), mode="reduce-overhead"),
], ids=["outside", "inside"])  # fmt: skip
def test_data_parallel_has_the_bits_of_one_device(parallel):
    model, x = nn.Sequential(nn.Linear(1000, 100), nn.LayerNorm(100)).to(DEVICE), mixed(30, 1000)
    want, spread = wrap(copy.deepcopy(model))(x), parallel(model)
    assert_same_bits(spread(x), want)
    with torch.enable_grad():
        result = spread(x)
        result.backward(mixed(30, 100))
    assert_same_bits(result, want)
    assert model[0].weight.grad.any()
    spread.replicate = lambda module, devices: [replica(module) for _ in devices]
    assert changed(spread(x), want) > 0


def test_a_shallow_copy_is_wrapped_and_runs_itself(graphs):
    model, x = wrap(Scaled()), mixed(4, 8)
    twin, layer = copy.copy(model), copy.copy(model.layer)
    twin.scale = 2
    assert twin.layer is model.layer
    for each in (twin, copy.deepcopy(twin)):
        assert_same_bits([each(x), each.encode(x)], [model(x) * 2, model.encode(x) * 2])
    assert_same_bits(layer(x), model.layer(x))
    assert len(graphs) == 6


def test_a_pickle_of_one_layer_holds_nothing_of_ours():
    assert b"bi_compile" not in pickle.dumps(wrap(Scaled()).layer)


# wrap(nn.Sequential(nn.Softmax(1))), as release 0.1.0 pickled it.
RELEASED = """
eNp9U89rFDEUtmy7M23FUluLbJciIlJBBv8CPVRPwhTbgyd5ZCbZJnQmmSaZrj0U9LaHQA/Gf9S/wJfNbNftLg4MX17er+8lX36s//7TezT93MAqXfJM
yqxWtK2YyUolLRGSae+2ztlVy6QVpPK//Juf/tYfu9RqdAt54SduGxqiSc0s0wadLoWiHY064xCkktCgJYzFKjMfGGb9nXd7UJDyckw0hUYz4EpdGu+2
S1VVrLRCyWCdaso0ox9FaQOFM+925mkxhe+E7QMQBkZtVS26fe6ewEjppfjB4i6MheUQ8i5mEcMHEaQakxsDJUF+tIt5eh8zHyF6jpY9K3rsgrHEMqA4
30L6s38dD2sPoFKE/i/icDlCmcUOKXQ3Hu5q7R3mLEmB4DVck3AV3iXnamRr8v1eCHxjwvu3nqf4b915/nhalu9G2Mv5flwdRHgeYRBhGOEowosILyO8
ivAaafWoqP3ntbYwLumOE3kWAkpVN6Ji2ViTpkEtZqgvLXAWl55EF0Wix7zH3+duuCqh29DzDD3XeKKaKMBgbLayVNdBhd5tMK0V5mwSGyQ9PZk+dra4
aF1CbySpReknbWH9WTjYvpBNa43PTeH2YU4EZkTwHaygh6y+zpYdK5fMZvyGg53yD279BKU4HfMtPqauBJ0KFETdVD7nnyIN/gX7M1O0RfYXDFqQkA==
"""


def test_a_pickle_of_the_first_release_is_wrapped_like_any_other(graphs, monkeypatch):
    monkeypatch.setattr("bi_compile.wrapping.budget.Price.is_met_by", lambda *_: True)
    model, x = pickle.loads(zlib.decompress(base64.b64decode(RELEASED))), mixed(4, 8)
    twin = replica(model)
    twin[0].dim = 0
    assert_same_bits([model(x), model[0](x), twin(x)], [x.softmax(1), x.softmax(1), x.softmax(0)])
    with said("has been replaced") as messages:
        fuse_the_head(model, nn.Sequential.forward).forward(x)
    assert (len(graphs), len(messages)) == (4, 1)


@pytest.mark.parametrize("module, names", [
    ("wrapping", "Wrapping"),
    ("wrapping.compiler", "Compiler"),
    ("wrapping.entries", "Entry Compiled Call Loop Generation Processors GradientHooks GraphedDecoding"),
    ("wrapping.hugging_face", "Inputs _RequireGradient"),
])  # fmt: skip
def test_every_class_that_the_first_release_pickled_is_found(module, names):
    found = [pickle.loads(f"cbi_compile.{module}\n{name}\n.".encode()) for name in names.split()]
    assert [each.__name__ for each in found] == names.split()


@pytest.fixture
def accelerator():
    return Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")


@pytest.mark.parametrize("steps", [
    "wrap prepare wrap unwrap wrap restore unwrap",
    "wrap prepare restore",
    "wrap prepare unwrap restore wrap",
    "prepare wrap wrap unwrap wrap restore",
    "wrap hook wrap unwrap wrap unhook",
    "hook wrap unhook unwrap",
    "wrap hook prepare unwrap wrap restore unhook",
])  # fmt: skip
def test_accelerate_and_wrap_undo_only_their_own_work(graphs, accelerator, steps):
    if {"hook", "restore"} <= {*steps.split()} and Version(accelerate.__version__) < Version("1.16"):
        pytest.skip("this breaks a model that is not wrapped too")
    model, x, done = Scaled(), mixed(4, 8), set()
    plain, attributes = model(x), set(vars(model))
    with torch.autocast(DEVICE, torch.bfloat16):
        cast = model(x).float()
    actions = {
        "wrap": wrap,
        "unwrap": unwrap,
        "prepare": accelerator.prepare,
        "restore": functools.partial(accelerator.unwrap_model, keep_fp32_wrapper=False),
        "hook": functools.partial(add_hook_to_module, hook=AlignDevicesHook(DEVICE)),
        "unhook": remove_hook_from_module,
    }
    for step in steps.split():
        actions[step](model)
        done = (done | {step}) - {{"unwrap": "wrap", "restore": "prepare"}.get(step)}
        graphs.clear()
        with said() as messages:
            assert_same_bits([model(x), model.forward(x)], [cast if "prepare" in done else plain] * 2, step)
        assert (len(graphs), messages) == (2 * ("wrap" in done), []), step
        assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert set(vars(unpickled(unwrap(model)))) - {"forward", "_is_accelerate_prepared"} == attributes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, replica])
def test_a_copy_of_a_prepared_model_runs_itself(graphs, accelerator, duplicate):
    model, x = accelerator.prepare(wrap(Scaled())), mixed(4, 8)
    twin = duplicate(model)
    twin.scale = 0
    assert model(x).any() and not twin(x).any()
    assert len(graphs) == 2


def test_a_method_that_another_library_holds_follows_wrap_and_unwrap(graphs):
    model, x = Scaled(), mixed(4, 1000)
    stock, ours = model.encode(x), our_sum(x)
    forward, encode = wrap(model).forward, model.encode
    model.encode = lambda x: encode(x)
    for change, want in ((functools.partial(wrap, dynamic=False), ours), (unwrap, stock)):
        change(model)
        forward(x[:, :8])
        assert_same_bits(model.encode(x), want)
        assert len(graphs) == 1


def our_sum(x):
    with set_batch_invariant_mode():
        ours = x.sum(1)
    assert changed(ours, x.sum(1)) > 0
    return ours


def fuse_the_head(model, head):
    """As TRL does. The new method borrows the old one's signature."""

    @functools.wraps(model.forward)
    def forward(self, *args, **kwargs):
        return head(self, *args, **kwargs)

    model.forward = types.MethodType(forward, model)
    return model


class Softening(ModelHook):
    def post_forward(self, module, output):
        return output.softmax(1)


REPLACEMENTS = {
    "fused": lambda model: fuse_the_head(model, lambda self, x: self.layer(x).softmax(1)),
    "hook": lambda model: add_hook_to_module(model, Softening()),
    "deleted": lambda model: delattr(model, "forward"),
}


@pytest.mark.parametrize("road", [lambda model: model, torch.compile], ids=["call", "stock"])
@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_call_of_the_model_covers_a_replaced_forward(without_inductor, replace, road):
    model, x = wrap(Scaled(1000)), mixed(40, 1000)  # a stock product of few terms may add them in our order
    replace(model)
    with said() as messages:
        got = road(model)(x)
    assert not messages
    assert_same_bits(got, wrap(model, compile=False)(x))
    assert changed(got, unwrap(model)(x)) > 0


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_direct_call_of_a_replaced_forward_is_named_until_the_next_wrap(graphs, replace):
    x = mixed(4, 8)
    for is_wrapped_again in (False, False, True):
        replace(model := wrap(Scaled()))
        with said("forward of a wrapped Scaled has been replaced") as messages:
            run = (wrap(model) if is_wrapped_again else model).forward
            run(x), run(x)
        assert len(messages) == (not is_wrapped_again)


def test_wrapping_again_follows_a_change_of_class(graphs):
    class Doubled(Scaled):
        def forward(self, x):
            return super().forward(x) * 2

    model, x = wrap(Scaled()), mixed(4, 8)
    want, model.__class__ = model(x) * 2, Doubled
    assert_same_bits(wrap(model)(x), want)


def test_a_forward_that_is_replaced_inside_the_graph_or_compiled_again_is_covered(graphs):
    inner = wrap(Scaled())
    model, x = wrap(nn.Sequential(inner)), mixed(4, 8)
    fuse_the_head(inner, lambda self, x: self.layer(x).softmax(1))
    model.forward = torch.compile(model.forward, backend="eager")
    with said() as messages:
        model(x)
    assert not messages and "softmax" in graphs[0].code


def test_generate_covers_a_replaced_forward():
    model, inputs = wrap(llama(), compile=False), padded([prompt(3), prompt(9)])
    inputs |= {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    want = model.generate(**inputs).logits
    with said() as messages:
        assert_same_bits(fuse_the_head(model, transformers.LlamaForCausalLM.forward).generate(**inputs).logits, want)
    assert not messages


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.endings = []

    def generate(self, x):
        try:
            with BaseTorchFunctionMode():
                yield
            while True:
                x = yield x.sum(1)
        except KeyError:
            return x.sum(1)
        finally:
            self.endings.append(is_batch_invariant_mode_enabled())

    async def encode(self, x):
        await asyncio.sleep(0)
        return x.sum(1)

    async def predict(self, x):
        try:
            while True:
                await asyncio.sleep(0)
                x = yield x.sum(1)
        except KeyError:
            yield x.sum(1)
        finally:
            self.endings.append(is_batch_invariant_mode_enabled())


@pytest.mark.parametrize("has_gradients", [False, True])
def test_each_step_of_a_generator_is_ours_and_nothing_between(has_gradients):
    model, x = wrap(Streaming()), mixed(4, 1000)
    with torch.set_grad_enabled(has_gradients):
        stream, left = model.generate(x), model.generate(x)
        assert inspect.isgenerator(stream)
        next(stream), next(left)
        assert not _get_current_function_mode_stack() and not is_batch_invariant_mode_enabled()
        assert_same_bits([next(stream), stream.send(x * 2)], [our_sum(x), our_sum(x * 2)])
        with pytest.raises(StopIteration) as end:
            stream.throw(KeyError())
        assert_same_bits(end.value.value, our_sum(x * 2))
        left.close()
    assert model.endings == [True, True] and not _get_current_function_mode_stack()


def test_a_lazy_map_is_ours():
    class Mapping(nn.Module):
        def encode(self, batches):
            return map(lambda x: x.sum(1), batches)

    batches = [mixed(4, 1000), mixed(4, 1000)]
    assert_same_bits([*wrap(Mapping()).encode(batches)], [*map(our_sum, batches)])


def test_each_step_of_a_coroutine_is_ours_and_no_other_task():
    model, x = wrap(Streaming()), mixed(4, 1000)

    async def bystander():
        return x.sum(1)

    async def main():
        assert_same_bits(await asyncio.gather(model.encode(x), bystander()), [our_sum(x), x.sum(1)])
        stream = model.predict(x)
        results = [await anext(stream), await stream.asend(x * 2), await stream.athrow(KeyError())]
        assert_same_bits(results, [our_sum(x), our_sum(x * 2), our_sum(x * 2)])
        await stream.aclose()
        assert model.endings == [True]

    asyncio.run(main())


def test_a_seed_serves_each_step_of_a_generate_that_yields(monkeypatch):
    class Yielding(transformers.LlamaForCausalLM):
        def generate(self, ids, draws_itself=False):
            for _ in range(3):
                if draws_itself:
                    yield torch.multinomial(torch.ones(5), 1)
                ids = super().generate(ids, max_new_tokens=1, do_sample=True)
                yield ids[0, -1].item()

    run_uncompiled(monkeypatch)
    model, ids = wrap(Yielding(llama().config).to(DEVICE).eval()), prompt(4)[None]
    plain = llama()
    plain.load_state_dict(model.state_dict())
    want = [wrap(plain).generate(ids, max_new_tokens=3, do_sample=True, seed=seed)[0, 4:].tolist() for seed in (1, 2)]
    in_turns = zip(model.generate(ids, seed=1), model.generate(ids, seed=2), strict=True)
    assert list(in_turns) == list(zip(*want, strict=True))
    with pytest.raises(ValueError, match="other than transformers' own"):
        next(model.generate(ids, draws_itself=True, seed=1))
