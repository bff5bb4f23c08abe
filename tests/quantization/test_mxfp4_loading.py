"""gpt-oss, loaded the usual way. transformers would fetch a Hub kernel if it could, and else decode the experts."""

import copy
import gc
import logging
import pickle
import re
import weakref

import pytest
import torch
import transformers
from quantized_models import load, save_mxfp4
from support import DEVICE, assert_same_bits, compiled, slow
from tiny_models import graphs, padded, prompt
from torch.nn.utils.parametrize import register_parametrization
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import bi_compile
from bi_compile import set_batch_invariant_mode

pytestmark = pytest.mark.filterwarnings("error::bi_compile.InvarianceWarning")
KEPT = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False, "max_new_tokens": 3}


class FetchedFromTheHub(Exception):
    pass


@pytest.fixture
def folder(tmp_path, monkeypatch):
    def fetch(*_, **__):
        raise FetchedFromTheHub

    save_mxfp4(tmp_path)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", fetch)
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_kernels_available", lambda: False)
    return tmp_path


@pytest.fixture
def with_kernels(folder, monkeypatch):
    """As on a GPU. On a CPU, some releases decode the experts even so."""
    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: torch.device("cuda"))


def as_without_us(folder, **settings):
    with set_batch_invariant_mode(False):
        return load(folder, **settings)


def is_packed(model):
    """By the memory that the experts hold."""
    experts = [each.mlp.experts for each in model.model.layers]
    with torch._C.DisableTorchFunctionSubclass():
        held = sum(x.untyped_storage().nbytes() for each in experts for x in (*each.parameters(), *each.buffers()))
    return held < 0.6 * len(experts) * 4 * 3 * 96 * 256


def assert_same_model(got, want):
    assert [type(each) for each in got.modules()] == [type(each) for each in want.modules()]
    for ours, theirs in zip(got.parameters(), want.parameters(), strict=True):
        assert (type(ours), ours.stride(), ours.requires_grad) == (type(theirs), theirs.stride(), theirs.requires_grad)
        assert not hasattr(ours, "packed")
    assert [*dict(got.named_buffers())] == [*dict(want.named_buffers())]
    assert_same_bits(dict(got.named_parameters()), dict(want.named_parameters()))


def test_no_kernel_is_fetched_and_the_experts_stay_packed(folder, with_kernels):
    model, ids = load(folder), prompt(9)[None]
    with set_batch_invariant_mode():
        want = load(folder)(ids).logits
    assert (model(ids).logits - want).norm() < 0.02 * want.norm()
    assert_same_bits(bi_compile.wrap(model, compile=False)(ids).logits, want)
    assert is_packed(model) and model.is_quantized


def test_the_hub_is_asked_where_the_mode_is_switched_off(folder, with_kernels):
    with pytest.raises(FetchedFromTheHub):
        as_without_us(folder)


def test_experts_are_decoded_at_once_if_that_is_asked_for(folder):
    with set_batch_invariant_mode():
        asked = load(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert not is_packed(asked) and not is_packed(as_without_us(folder))


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm"])
def test_inference_keeps_the_experts_packed_and_has_the_bits_of_the_decoded_ones(folder, experts, caplog):
    caplog.set_level(logging.INFO, "bi_compile")
    batch, found = padded([prompt(5), prompt(40)]), []
    for model in (make(folder, experts_implementation=experts) for make in (as_without_us, load)):
        bi_compile.wrap(model.to(DEVICE).eval(), compile=False)
        found.append([model(**batch).logits, model.generate(**batch, **KEPT).logits])
    assert_same_bits(*found)
    assert is_packed(model) and not [each for each in caplog.messages if re.search("own loop|slower", each)]


@pytest.mark.parametrize("executor", ["compile", slow("wrap")])
def test_graphs_keep_the_experts_packed_until_they_are_decoded(folder, executor, request):
    if DEVICE == "cpu":
        request.getfixturevalue("with_our_pointwise")
    model, ids = load(folder), prompt(18).view(2, 9)
    want = bi_compile.wrap(as_without_us(folder), compile=False)(ids).logits
    run = compiled(model) if executor == "compile" else bi_compile.wrap(model, compile=True)
    assert_same_bits(run(ids, use_cache=False).logits, want)
    assert is_packed(model)
    model.model.layers[1].mlp.experts.down_proj.zero_()
    with set_batch_invariant_mode():
        now = model(ids).logits
    assert_same_bits(run(ids, use_cache=False).logits, now)
    assert not torch.equal(now, want)


IDS = torch.arange(3, 12, device=DEVICE)[None]
USES = {
    "a stock call": lambda model: model(IDS).logits,
    "stock compile": lambda model: torch.compile(model, backend="eager", fullgraph=True)(IDS, use_cache=False).logits,
    "an export": lambda model: torch.export.export(model, (IDS,), {"use_cache": False}).state_dict,
    "a read": lambda model: model.model.layers[1].mlp.experts.down_proj[1].clone(),
    "a read of data": lambda model: model.model.layers[1].mlp.experts.down_proj.data,
    "a write": lambda model: model.model.layers[0].mlp.experts.gate_up_proj.mul_(2),
    "a list": lambda model: torch.stack([each.mlp.experts.down_proj for each in model.model.layers]),
    "the state": lambda model: model.state_dict(),
    "a copy": lambda model: copy.deepcopy(model).state_dict(),
    "a copy of a weight": lambda model: copy.deepcopy(model.model.layers[0].mlp.experts.down_proj),
    "a narrower dtype": lambda model: model.half().state_dict(),
}


@pytest.mark.parametrize("use", USES)
def test_any_other_use_finds_the_model_that_transformers_makes(folder, use):
    model, want = load(folder), as_without_us(folder)
    assert is_packed(model)
    assert_same_bits(USES[use](model), USES[use](want))
    assert_same_model(model, want)


def doubled(experts):
    return {name: 2 * x for name, x in experts.state_dict().items()}


def by_accelerate(experts, values):
    pytest.importorskip("accelerate").utils.set_module_tensor_to_device(
        experts, "down_proj", DEVICE, values["down_proj"]
    )


def with_wider_biases(experts, _):
    for bias in experts.down_proj_bias, experts.gate_up_proj_bias:
        bias.data = bias.data.float()


CHANGES = {
    "assignment": lambda experts, values: setattr(experts, "down_proj", torch.nn.Parameter(values["down_proj"])),
    "assigned state": lambda experts, values: experts.load_state_dict(values, assign=True),
    "accelerate": by_accelerate,
    "a parametrization": lambda experts, _: register_parametrization(experts, "down_proj", torch.nn.ReLU()),
    "wider biases": with_wider_biases,
}


@pytest.mark.parametrize(
    ("change", "compiles"), [*((each, False) for each in CHANGES), slow("assignment", True), slow("accelerate", True)]
)
def test_a_weight_that_is_replaced_without_being_read_is_used(folder, change, compiles, request):
    if DEVICE == "cpu" and compiles:
        request.getfixturevalue("with_our_pointwise")
    model, want = bi_compile.wrap(load(folder), compile=compiles), bi_compile.wrap(as_without_us(folder), compile=False)
    before = graphs()
    model(IDS)
    assert is_packed(model) and (graphs() > before) == compiles
    values = doubled(want.model.layers[1].mlp.experts)
    for each in model, want:
        CHANGES[change](each.model.layers[1].mlp.experts, values)
    assert_same_bits(model(IDS).logits, want(IDS).logits)
    assert not [*model.model.layers[1].mlp.experts.buffers()]


def test_a_functional_call_uses_its_weights_and_leaves_those_of_the_model(folder):
    models = [bi_compile.wrap(make(folder), compile=False) for make in (load, as_without_us)]
    values = doubled(models[1].model.layers[0].mlp.experts)
    values = {f"model.layers.0.mlp.experts.{name}": x for name, x in values.items()}
    assert_same_bits(*(torch.func.functional_call(each, values, IDS).logits for each in models))
    assert_same_bits(*(each(IDS).logits for each in models))
    assert_same_model(*models)


def test_a_pickle_needs_nothing_of_ours(folder):
    model = load(folder)
    for part in (load(folder).model, load(folder).model.layers[0].mlp.experts.down_proj):
        assert b"bi_compile" not in pickle.dumps(part)
    assert_same_model(pickle.loads(pickle.dumps(model)), as_without_us(folder))


def test_a_model_is_moved_and_widened_packed(folder):
    model, ids = load(folder).cpu().float().to(DEVICE), prompt(9)[None]
    want = as_without_us(folder).float()
    assert_same_bits(*(bi_compile.wrap(each, compile=False)(ids).logits for each in (model, want)))
    assert is_packed(model)
    assert_same_bits(model.state_dict(), want.state_dict())


@pytest.mark.parametrize("compiles", [False, slow(True)])
def test_an_optimizer_that_is_made_first_trains_the_experts(folder, compiles, request):
    if DEVICE == "cpu":
        request.getfixturevalue("with_our_pointwise")
    ids, models = prompt(18).view(2, 9), (load(folder), as_without_us(folder))
    for model in models:
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=1)
        with torch.enable_grad():
            bi_compile.wrap(model.train(), compile=compiles)(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
    assert_same_model(*models)
    before = as_without_us(folder).model.layers[1].mlp.experts
    assert type(before) is GptOssExperts and not torch.equal(
        before.down_proj, model.model.layers[1].mlp.experts.down_proj
    )


def test_a_weight_outlives_its_model_which_needs_no_collector(folder):
    model = load(folder)
    gc.collect()
    weight, experts = model.model.layers[0].mlp.experts.down_proj, weakref.ref(model.model.layers[0].mlp.experts)
    del model
    assert experts() is None
    assert_same_bits(weight, as_without_us(folder).model.layers[0].mlp.experts.down_proj)
