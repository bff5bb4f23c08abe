"""Training and generating with one process's results: `torchrun --nproc-per-node 2 two_ranks.py`."""

import hashlib
import sys

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import bi_compile

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
ranks = PartialState(cpu=not torch.cuda.is_available())
mesh = init_device_mesh(ranks.device.type, (ranks.num_processes,))
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
prompts = ["One, two,", "The capital of France is", "Here is a short story about a cat and a dog.", "Hello"]


def report(label: str, rows: list[torch.Tensor]) -> None:
    ranks.print(f"{label}: logits hash to {hashlib.sha256(torch.cat(rows).numpy()).hexdigest()[:16]}")


def generate(label: str, model: torch.nn.Module) -> None:
    """Each rank has a whole model, and some of the prompts."""
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with ranks.split_between_processes(prompts) as own:
        out = model.generate(**tokenizer(own, padding=True, return_tensors="pt").to(ranks.device), **settings)
    report(label, gather_object([torch.stack(out.logits, 1).cpu()]))


batch = tokenizer(prompts[2], return_tensors="pt").to(ranks.device)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(ranks.device)
generate("stock generate", model)
usual = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
parallelize_module(model, mesh, {f"model.layers.*.mlp.{key}": style for key, style in usual.items()})
report("stock, the usual plan", [model(**batch).logits.detach().cpu()])

model = bi_compile.wrap(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(ranks.device))
generate("wrapped generate", model)
parallelize_module(model, mesh, bi_compile.tensor_parallel_plan(model, mesh))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
model(**batch, labels=batch["input_ids"]).loss.backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
report("wrapped, our plan, after a step", [model(**batch).logits.detach().cpu()])
torch.distributed.destroy_process_group()
