"""The training examples, on a tiny model that is saved as a real one is."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import llama, tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["weights", "adapter"])
def test_grpo_has_a_ratio_of_exactly_one(flags, tmp_path, monkeypatch, capsys, inductor_on_gpu):
    pytest.importorskip("peft")
    llama().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["grpo.py", str(tmp_path), "--steps=2", *flags])
    with torch.enable_grad():
        runpy.run_path(str(EXAMPLES / "grpo.py"), run_name="__main__")
    ours, stock = zip(*re.findall(r"log-ratio (\S+) with bi_compile, (\S+) with", capsys.readouterr().out), strict=True)
    assert ours == ("0", "0")
    assert torch.cuda.is_available() or max(map(float, stock)) > 0
