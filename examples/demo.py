"""One prompt, alone and left-padded among others: how many of its logits change?"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue? Answer in one short sentence.",
    "Plan a three-day walk along a rocky coast for two people who dislike hills, and list what they should carry.",
    "What is 17 times 23?",
    "Translate into French: the library opens at nine, but the reading room stays shut until noon.",
]

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(device)


@torch.no_grad()
def first_prompt_logits(run: torch.nn.Module, prompts: list[str]) -> torch.Tensor:
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    return run(**batch, position_ids=positions, use_cache=False).logits[0, batch.attention_mask[0].bool()]


print(f"{NAME}, bfloat16, {device}: logits of one prompt that change in a left-padded batch of {len(PROMPTS)}")
for label, run in {
    "stock PyTorch": model,
    "batch_invariant": torch.compile(model, backend="batch_invariant", fullgraph=True, dynamic=False),
}.items():
    alone, batched = first_prompt_logits(run, PROMPTS[:1]), first_prompt_logits(run, PROMPTS)
    changed = (alone.view(torch.int16) != batched.view(torch.int16)).sum()
    print(f"  {label:<16}{changed:>8,} of {alone.numel():,}", flush=True)
