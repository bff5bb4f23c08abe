"""The eager executor starts without Inductor's compiler."""

from support import python

PROGRAM = """
import sys, torch, bi_compile
from bi_compile.passes.decompositions import decompositions
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
bi_compile.wrap(LlamaForCausalLM(config)).generate(torch.tensor([[3, 4, 5]]), max_new_tokens=2, do_sample=False)
print("torch._inductor.lowering" in sys.modules)
before = decompositions().keys()
import bi_compile.passes.pipeline
print(*sorted(map(str, decompositions().keys() ^ before)))
"""


def test_a_first_answer_does_not_load_inductor_whose_loading_adds_no_decomposition(tmp_path):
    assert python(PROGRAM, tmp_path) == ["False"]
