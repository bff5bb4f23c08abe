"""Benchmark answers that do not depend on the batch size. Needs `pip install 'lm-eval[hf]'`."""

import json
import sys
import tempfile

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import bi_compile

THINGS = ["a cat", "the open sea", "rain", "a very old oak tree", "bread", "the far side of the moon"]
data = tempfile.NamedTemporaryFile("w", suffix=".jsonl")  # noqa: SIM115
print(*(json.dumps({"text": f"Q: What is {each}?\nA:"}) for each in THINGS), sep="\n", file=data, flush=True)
FILE = {"dataset_path": "json", "dataset_kwargs": {"data_files": data.name}, "test_split": "train"}
ASK, LIMITS = FILE | {"doc_to_text": "text", "doc_to_target": "yes"}, {"until": ["\n"], "max_gen_toks": 6}
BITS = {"metric_list": [{"metric": "bits_per_byte"}]}
TASKS = [
    ASK | {"task": "likelihood", "output_type": "loglikelihood"},
    ASK | {"task": "choice", "output_type": "multiple_choice", "doc_to_choice": ["yes", "no", "a living thing"]},
    ASK | {"task": "rolling", "output_type": "loglikelihood_rolling", "doc_to_target": "text"} | BITS,
    ASK | {"task": "greedy", "generation_kwargs": LIMITS | {"do_sample": False}},
    ASK | {"task": "sampling", "generation_kwargs": LIMITS | {"do_sample": True, "temperature": 1.0}, "repeats": 2},
]
name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
lm = HFLM(name, dtype="float32", device="cuda" if torch.cuda.is_available() else "cpu")


def answers(batch_size: int | str) -> dict[str, list]:
    runner = HFLM(lm.model, tokenizer=lm.tokenizer, batch_size=batch_size)
    results = simple_evaluate(runner, tasks=TASKS, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0)
    return {task: [each["resps"] for each in samples] for task, samples in results["samples"].items()}


def changed(*batch_sizes: int | str) -> dict[str, int]:
    alone, *others = map(answers, batch_sizes)
    return {task: sum(any(x != run[task][i] for run in others) for i, x in enumerate(alone[task])) for task in alone}


print(f"stock:   of {len(THINGS)} samples, these change with the batch size: {changed(1, 8)}")
bi_compile.wrap(lm.model)
print(f"wrapped: {changed(1, 8, 'auto')}")
