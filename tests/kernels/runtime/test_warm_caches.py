"""A second process builds nothing, wherever the first one's cache folders are by then."""

import os
import shutil
from pathlib import Path

import pytest
from support import python, slow

# It notes each run of a compiler that writes a file. Root may write anywhere, so a folder is only said to be read-only.
PRELUDE = """
import os, sys, warnings
builds, access = [], os.access
os.access = lambda path, mode, **rest: access(path, mode, **rest) and not (mode & os.W_OK and "sealed" in str(path))
def note(event, details):
    if event == "subprocess.Popen" and "-o" in details[1] and "-E" not in details[1]:
        builds.append(details[1])
sys.addaudithook(note)
warnings.filterwarnings("error", "Compiled code goes to")
import torch, bi_compile
"""
MODEL = """
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(40, 30), torch.nn.GELU(), torch.nn.Softmax(-1)).to(device)
with torch.no_grad():
    result = {}(torch.randn(5, 40).to(device))
traced = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
print(hash(tuple(result.flatten().tolist())), len(builds) + traced, *["".join(map(str, each[-3:])) for each in builds])
"""
EAGER = MODEL.format("bi_compile.wrap(model, compile=False)")
COMPILED = MODEL.format("torch.compile(model, backend='batch_invariant', fullgraph=True)")
TRITON = """
import triton
from ahead_of_time import HOPPER, AbsentGpu, scan
triton.runtime.driver.set_active(AbsentGpu(90))
print(scan.plan_scan(*[torch.empty(1, 8, 8)] * 2, "cumsum", HOPPER)[0].compile().hash, len(builds))
"""


@pytest.mark.parametrize("program", [
    pytest.param(EAGER, id="eager"), pytest.param(COMPILED, id="compiled"), pytest.param(TRITON, id="triton")
])  # fmt: skip
@pytest.mark.parametrize("place", ["sealed", slow("moved")])
def test_a_second_process_builds_nothing(program, place, tmp_path, monkeypatch):
    def run(name):
        """As in a new container, nothing else is kept."""
        for variable in ("HOME", "TMPDIR"):
            (scratch := tmp_path / f"{variable}{len(os.listdir(tmp_path))}").mkdir()
            monkeypatch.setenv(variable, str(scratch))
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / name / "inductor"))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / name / "triton"))
        return python(PRELUDE.replace("sealed", str(tmp_path / "sealed")) + program, Path(__file__).parent)

    if program is TRITON:
        pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    bits, builds, *_ = run("first")
    assert int(builds) > 0
    shutil.copytree(tmp_path / "first", tmp_path / place)
    shutil.rmtree(tmp_path / "first")
    assert run(place) == [bits, "0"]
    assert not (tmp_path / "first").exists()
