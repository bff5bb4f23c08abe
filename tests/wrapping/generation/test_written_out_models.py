"""A model's own attention function is replaced by the paged operator only if it is the same function."""

import contextlib
import sys

import pytest
import torch
import transformers
from fast_loop import CAPPED, SINKS, assert_as_plain, batch
from support import DEVICE, slow
from tiny_models import build, wrap

from bi_compile.wrapping.generation import inputs, runner, served
from bi_compile.wrapping.generation.scheduler import Limits


@pytest.fixture
def findings(monkeypatch):
    found, try_out = [], served.try_out
    monkeypatch.setattr(served, "try_out", lambda *given: found.append(try_out(*given)) or found[-1])
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("kind", "config"), [("gpt_oss", SINKS), ("gemma2", CAPPED)])
def test_sinks_and_soft_caps_are_the_operators(steps, findings, kind, config, dtype):
    assert_as_plain(wrap(build(kind, dtype, **config), compile=False), steps, batch(3, 70, 18))
    assert [each.has_tiles for each in findings] == [False]


CHANGES = {
    "a limit that the sample does not reach": lambda q, named: (q.clamp(max=1e4), named),
    "another cap": lambda q, named: (q, named | {"softcap": 0.06}),
    "a rounding": lambda q, named: (q.half().to(q.dtype), named),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=str)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_another_function_is_called_on_gathered_keys(monkeypatch, steps, findings, change, dtype):
    model = build("gemma2", dtype, **CAPPED)
    home = sys.modules[type(model).__module__]

    def changed(module, q, *rest, stock=home.eager_attention_forward, **named):
        q, named = change(q, named) if module.layer_idx == 1 else (q, named)
        return stock(module, q, *rest, **named)

    monkeypatch.setattr(home, "eager_attention_forward", changed)
    assert_as_plain(wrap(model, compile=False), steps, batch(3, 70, 18))
    assert [each.has_tiles for each in findings] == [True]


def test_under_autocast(steps):
    model = wrap(build("gpt_oss", torch.float32, **SINKS), compile=False)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_as_plain(model, steps, batch(3, 70))


def test_a_first_call_in_inference_mode_and_sinks_that_change_their_type(steps, findings):
    model = wrap(build("gpt_oss", torch.bfloat16, **SINKS), compile=False)
    with torch.inference_mode():
        assert_as_plain(model, steps, batch(3, 9))
    sinks = model.model.layers[0].self_attn.sinks
    sinks.data = sinks.data.float()
    assert_as_plain(model, steps, batch(3, 9))
    assert [each.has_tiles for each in findings] == [False, True]


def test_a_long_request_does_not_widen_the_steps_of_the_others(monkeypatch, steps):
    widths, packed = [], inputs.packed
    monkeypatch.setattr(
        inputs, "packed", lambda chunks, sizes, *x: widths.append(sizes.width) or packed(chunks, sizes, *x)
    )
    monkeypatch.setattr(inputs, "LEAST_WIDTH", 2)
    monkeypatch.setattr(runner, "MOST_CAPTURED", 0)
    monkeypatch.setitem(served.LIMITS, DEVICE, Limits(16, 1, 2))
    assert_as_plain(wrap(build("gemma2", torch.bfloat16, **CAPPED), compile=False), steps, batch(3, 70))
    assert 2 in widths and max(widths) >= 39


def test_decode_keeps_the_experts_of_prefill_under_autocast(monkeypatch, steps):
    """On a GPU, transformers 5.17 switches to experts that autocast reaches. Here it does on any device."""

    @contextlib.contextmanager
    def switching(model):
        model.set_experts_implementation("batched_mm")
        yield
        model.set_experts_implementation("grouped_mm")

    monkeypatch.setattr(transformers.GenerationMixin, "_optimize_model_for_decode", switching, raising=False)
    test_under_autocast(steps)
