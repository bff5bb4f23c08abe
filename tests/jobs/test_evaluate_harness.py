"""lm-evaluation-harness on pretrained models, from Python and from its command line."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import DEVICE

TASK = {"dataset_path": "json", "dataset_kwargs": {"data_files": "data.jsonl"}, "test_split": "train"}
TASK |= {"doc_to_text": "text", "doc_to_target": "yes"}
TASKS = {
    "likelihood": {"output_type": "loglikelihood"},
    "sampling": {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "temperature": 1.0}, "repeats": 2},
}


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
def test_no_answer_changes_with_the_batch_size(output_of, model):
    stock, ours = map(ast.literal_eval, re.findall(r"\{.*\}", output_of("evaluate_harness.py", model)))
    assert ours == dict.fromkeys(["likelihood", "choice", "rolling", "greedy", "sampling"], 0)
    assert all(stock[task] > 0 for task in ("likelihood", "choice", "sampling"))


def run(folder, program, *arguments):
    command = [Path(sys.executable).with_name(program), *arguments, "--tasks", *(f"{task}.yaml" for task in TASKS)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": "It is" + " so" * n}) for n in range(5)))
    for task, settings in TASKS.items():
        (tmp_path / f"{task}.yaml").write_text(json.dumps(TASK | settings | {"task": task}))
    return tmp_path


def answers(folder, batch_size, *command):
    out = folder / f"{command[0]} {batch_size}"
    flags = "--model_args", "pretrained=distilbert/distilgpt2", "--device", DEVICE, "--batch_size", batch_size
    done = run(folder, *command, *flags, "--log_samples", "--output_path", out)
    assert done.returncode == 0 and "InvarianceWarning" not in done.stderr, done.stderr[-4000:]
    lines = {task: next(out.rglob(f"samples_{task}_*")).read_text().splitlines() for task in TASKS}
    return {task: [json.loads(line)["resps"] for line in each] for task, each in lines.items()}


def test_the_command_gives_one_answer_at_any_batch_size(folder):
    alone, together = (answers(folder, size, "bi-compile", "lm-eval") for size in ("1", "auto"))
    assert together == alone and len(alone["likelihood"]) == len(alone["sampling"]) == 5


def test_the_stock_command_does_not(folder):
    alone, together = (answers(folder, size, "lm-eval") for size in ("1", "8"))
    assert all(alone[task] != together[task] for task in TASKS)


def test_the_command_refuses_another_type_of_model(folder):
    done = run(folder, "bi-compile", "lm-eval", "run", "--model", "dummy")
    assert done.returncode == 2 and "'dummy' cannot be made batch-invariant" in done.stderr, done.stderr[-4000:]
