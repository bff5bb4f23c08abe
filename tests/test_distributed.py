"""Real processes: gloo over loopback on the CPU, and NCCL at one rank on a GPU. ranks.py has the checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
MODELS = [
    "columns",
    "columns_in_training",
    "usual_plan",
    "hugging_face",
    "ddp",
    "fsdp",
    "fsdp_before_wrap",
    "between_units",
]


def passed(ranks, *checks, gpu=False):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launcher, "ranks.py", *checks]
    run = subprocess.run(command, cwd=FOLDER, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, "\n".join(line for line in run.stderr.splitlines() if "rank0" in line) or run.stderr
    return all(run.stdout.count(f"passed {check}") >= ranks for check in checks)


def test_sums_and_updates_on_two_ranks():
    assert passed(2, "sums:quick", "updates")


@pytest.mark.slow
def test_sums_and_a_llama_on_four_ranks():
    assert passed(4, "sums:quick", "columns:quick", "updates")


@pytest.mark.slow
def test_each_kind_of_sharding_on_two_ranks():
    assert passed(2, "sharded_operands", "other_models", "hugging_face:quick", "between_units:quick")


@pytest.mark.slow
def test_data_parallel_training_on_two_ranks():
    assert passed(2, "ddp:quick", "fsdp:quick")


@pytest.mark.slow
@pytest.mark.parametrize("check", ["sums", *MODELS])
def test_with_inductor(check):
    assert all(passed(ranks, check) for ranks in ((1, 2, 4) if check in ("sums", "columns") else (2,)))


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["sums", "updates", "sharded_operands", *MODELS])
def test_nccl_at_one_rank(check):
    assert passed(1, check, gpu=True)
