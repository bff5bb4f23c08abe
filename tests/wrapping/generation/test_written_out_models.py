"""A model's own attention function is replaced by the paged operator only if it is the same function."""

import sys

import pytest
import torch
from fast_loop import CAPPED, SINKS, assert_as_plain, batch
from support import DEVICE
from tiny_models import build, wrap

from bi_compile.wrapping.generation import served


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


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_another_function_is_called_on_gathered_keys(monkeypatch, steps, findings, change):
    model = build("gemma2", torch.float32, **CAPPED)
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
