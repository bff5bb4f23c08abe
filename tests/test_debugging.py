"""PyTorch's usual tools show the graph before and after the rewrite."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[1] / "examples" / "inspect_graphs.py"


@pytest.mark.slow
def test_depyf_and_the_logs(tmp_path):
    if pytest.importorskip("depyf").__version__ == "0.20.0" and torch.__version__ >= "2.16":
        pytest.skip("this depyf breaks every Inductor compilation on this torch")
    environment = os.environ | {"TORCH_LOGS": "graph_code,aot_graphs"}
    run = subprocess.run([sys.executable, EXAMPLE, tmp_path], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    def dumped(pattern):
        return "".join(path.read_text() for path in tmp_path.glob(pattern))

    def logged(artifact):
        return "".join(line for line in run.stderr.splitlines() if f"[__{artifact}]" in line)

    for before, after in (
        (dumped("*BEFORE_PRE_GRAD*"), dumped("*Forward_graph*")),
        (logged("graph_code"), logged("aot_graphs")),
    ):
        assert "linear(" in before and "bi_compile.matmul" not in before
        assert "bi_compile.matmul" in after and "aten.mm" not in after
