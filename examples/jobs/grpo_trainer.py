"""GRPO with LoRA, in which the policy has the very probabilities that it sampled with. Needs `pip install trl peft`."""

import argparse
import hashlib

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import bi_compile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--stock", action="store_true", help="run without bi_compile")
given = parser.parse_args()


class Watched(GRPOTrainer):
    """Only prints. A rollout is scored once without gradients, and again in each micro-batch."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        if self.state.global_step % 2 == 0:
            ids, mask = (torch.cat([inputs[f"prompt_{x}"], inputs[f"completion_{x}"]], 1)[:1] for x in ("ids", "mask"))
            old, real = inputs["old_per_token_logps"][:1], inputs["completion_mask"][:1]
            new = self._get_per_token_logps_and_entropies(model, ids, mask, old.shape[1])[0]
            print(f"largest log-ratio before an update: {((new - old) * real).abs().max():g}")
        return super().compute_loss(model, inputs, *args, **kwargs)


prompts = ["The capital of France is", "Write a long word:", "One, two,", "Here is a short story about a cat."]
config = GRPOConfig(
    "grpo", max_steps=4, learning_rate=1e-3, num_generations=4, num_iterations=2, max_completion_length=8,
    per_device_train_batch_size=4, gradient_accumulation_steps=2, gradient_checkpointing=True,
    bf16=torch.cuda.is_available(), use_cpu=not torch.cuda.is_available(), save_strategy="no", disable_tqdm=True,
)  # fmt: skip
torch.manual_seed(0)
trainer = Watched(
    given.model,
    reward_funcs=lambda completions, **_: [len(each) for each in completions],
    args=config,
    train_dataset=Dataset.from_dict({"prompt": prompts}),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
)
if not given.stock:
    bi_compile.wrap(trainer)
trainer.train()

weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters() if each.requires_grad])
print(f"the adapter hashes to {hashlib.sha256(weights.float().cpu().numpy()).hexdigest()[:16]}")
