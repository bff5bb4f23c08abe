"""A model's logits on any number of ranks equal its logits on one: `torchrun --nproc-per-node 2 tensor_parallel.py`."""

import hashlib
import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import bi_compile

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (torch.distributed.get_world_size(),))

model = AutoModelForCausalLM.from_pretrained(name).to(device)
parallelize_module(model, mesh, bi_compile.tensor_parallel_plan(model, mesh))
bi_compile.wrap(model)

inputs = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt").to(device)
with torch.no_grad():
    logits = model(**inputs).logits
if mesh.get_rank() == 0:
    print(f"{mesh.size()} ranks: logits hash to {hashlib.sha256(logits.float().cpu().numpy()).hexdigest()[:16]}")
torch.distributed.destroy_process_group()
