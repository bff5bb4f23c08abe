"""The examples, on a tiny model that is saved as a real one is. test_debugging.py runs the one that shows graphs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import llama, tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def saved_model(tmp_path):
    llama().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)


@pytest.fixture
def output_of(tmp_path, monkeypatch, capsys, inductor_on_gpu):
    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path), *flags])
        with torch.enable_grad():
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_generate(output_of):
    assert "Same logits alone and in the batch: True" in output_of("generate.py")


def test_embed(output_of):
    pytest.importorskip("sentence_transformers")
    assert "wrapped: 0 of 16" in output_of("embed.py")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["weights", "adapter"])
def test_grpo_has_a_ratio_of_exactly_one(flags, output_of):
    pytest.importorskip("peft")
    printed = output_of("grpo.py", "--steps=2", *flags)
    ours, stock = zip(*re.findall(r"log-ratio (\S+) with bi_compile, (\S+) with", printed), strict=True)
    assert ours == ("0", "0")
    assert torch.cuda.is_available() or max(map(float, stock)) > 0
