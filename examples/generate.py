"""Greedy generation in which a prompt's tokens and logits do not depend on its batch."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import bi_compile

NAME = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
PROMPTS = ["The lighthouse keeper", "After three days of rain, the river behind the old mill", "One, two,"]

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = bi_compile.wrap(AutoModelForCausalLM.from_pretrained(NAME).to("cuda" if torch.cuda.is_available() else "cpu"))


def generate(prompts: list[str]) -> tuple[str, torch.Tensor]:
    """The first prompt's text and logits."""
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    out = model.generate(**batch, max_new_tokens=12, return_dict_in_generate=True, output_logits=True)
    return tokenizer.decode(out.sequences[0], skip_special_tokens=True), torch.stack(out.logits)[:, 0]


(text, together), (_, alone) = generate(PROMPTS), generate(PROMPTS[:1])
print(f"{text!r}\nSame logits alone and in the batch: {torch.equal(alone, together)}")
