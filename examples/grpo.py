"""A few steps of GRPO in which the trainer's log-probabilities equal the sampler's: `python grpo.py [--lora]`."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import bi_compile

PROMPTS = ["The capital of France is", "Write down three numbers that you like, and say why you like them:"]
GROUP, NEW_TOKENS, MICRO_BATCH = 3, 12, 2


def chosen_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def step(model: Any, tokenizer: Any, logprobs: Callable[..., Tensor], optimizer: Any, **seeding: Any) -> float:
    """Samples, scores in other batches with other padding, learns, and returns the largest log-ratio."""
    prompts = tokenizer([text for text in PROMPTS for _ in range(GROUP)], padding=True, return_tensors="pt")
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, **seeding}
    out = model.generate(**prompts.to(model.device), **settings, output_logits=True, return_dict_in_generate=True)
    answers = out.sequences[:, -NEW_TOKENS:]
    sampled = logprobs(torch.stack(out.logits, 1), answers)
    rewards = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(answers)]).view(-1, GROUP)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1).to(sampled)

    masks, largest = torch.cat([prompts["attention_mask"], torch.ones_like(answers)], 1), 0.0
    for rows in torch.arange(len(answers), device=model.device).split(MICRO_BATCH):
        used = masks[rows].any(0)
        ids, mask = out.sequences[rows][:, used], masks[rows][:, used]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
        log_ratios = logprobs(logits[:, -NEW_TOKENS - 1 : -1], answers[rows]) - sampled[rows]
        ratios = log_ratios.exp()
        gains = torch.minimum(ratios * advantages[rows], ratios.clamp(0.8, 1.2) * advantages[rows])
        (-gains.sum() / answers.numel()).backward()
        largest = max(largest, log_ratios.abs().max().item())
    optimizer.step()
    optimizer.zero_grad()
    return largest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--lora", action="store_true", help="train a PEFT adapter, and not the weights")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    if arguments.lora:
        import peft

        stock = peft.get_peft_model(stock, peft.LoraConfig(task_type="CAUSAL_LM"))
    ours = bi_compile.wrap(copy.deepcopy(stock).eval())  # eval() only turns dropout off
    our_logprobs = torch.compile(chosen_logprobs, backend="batch_invariant", fullgraph=True, dynamic=True)
    optimizers = [torch.optim.AdamW(model.parameters(), 1e-4) for model in (ours, stock)]

    for number in range(arguments.steps):
        seeds = [number * 100 + row for row in range(len(PROMPTS) * GROUP)]
        invariant = step(ours, tokenizer, our_logprobs, optimizers[0], seed=seeds)
        usual = step(stock.eval(), tokenizer, chosen_logprobs, optimizers[1])
        print(f"step {number}: largest log-ratio {invariant:g} with bi_compile, {usual:g} with stock PyTorch")


if __name__ == "__main__":
    main()
