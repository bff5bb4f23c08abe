"""A model with recurrent layers, such as Qwen3.5 or Mamba-2, gives a request the same logits in a left-padded batch."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bi_compile

name = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen3.5-0.8B"
model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
prompts = ["1 2 3 4 5 " * count for count in (1, 14, 30)]


def logits(texts: list[str]) -> torch.Tensor:
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    settings = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    return torch.stack(model.generate(**batch, **settings, output_logits=True, return_dict_in_generate=True).logits, 1)


def changed() -> int:
    return sum(not torch.equal(logits([text])[0], row) for text, row in zip(prompts, logits(prompts), strict=True))


print(f"stock:   {changed()} of {len(prompts)} requests change in the batch")
bi_compile.wrap(model)
print(f"wrapped: {changed()} of {len(prompts)}")
