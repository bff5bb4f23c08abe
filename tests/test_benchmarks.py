"""The benchmarks' parts that need no GPU."""

import functools
import json
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import engines, gemm, models, peer, results, tables, turns, workloads

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 100}
TINY = {
    "qwen2.5": SMALL | {"intermediate_size": 32, "num_attention_heads": 4, "head_dim": 16},
    "qwen3.5": SMALL | {"intermediate_size": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "mamba2": SMALL | {"num_heads": 8, "head_dim": 16, "state_size": 8},
    "unet": {"block_out_channels": (32, 32), "cross_attention_dim": 16},
}


@pytest.mark.parametrize("name", workloads.QWEN | workloads.ARCHITECTURES)
def test_a_workload_runs_at_a_small_size(name):
    work = workloads.ALL[name]
    if work.model == "unet":
        pytest.importorskip("diffusers")
    model = models.build(work.model, torch.float32, "cpu", **TINY[work.model])
    with torch.no_grad():
        result = work.step(model, model, min(work.batch, 2), 40)()
    assert work.step is models.train or result.isfinite().all()


def test_only_the_second_pass_of_attention_has_gradients():
    heads = [torch.randn(1, count, 5, 8) for count in (4, 2, 2)]
    with torch.no_grad():
        forward, both = (step() for step in engines.passes(engines.attend, heads))
    assert forward.requires_grad
    assert [each.shape for each in both] == [each.shape for each in heads]


def test_a_peer_that_cannot_be_imported_is_left_out(monkeypatch):
    monkeypatch.setattr(peer, "ENGINES", {"here": "an_engine", "absent": "no_engine.kernels"})
    monkeypatch.setitem(sys.modules, "an_engine", SimpleNamespace(log_softmax=abs))
    assert peer.kernels("log_softmax") == {"here": abs}


def test_saving_replaces_only_the_measured_rows_and_marks_those_of_another_machine(tmp_path):
    path, old, new = tmp_path / "figures.json", {"device": "old"}, {"device": "new"}

    def rows(**ratios):
        return [{"workload": name, "ours, ratio": ratio} for name, ratio in ratios.items()]

    results.save(path, "other", old, "a", rows(a=7))
    results.save(path, "gemm", old, "abcz", rows(a=9, b=9, c=9, z=9), gemm.summaries)
    results.save(path, "gemm", new, "abc", rows(c=4), gemm.summaries)
    results.save(path, "gemm", new, "abc", rows(a=1), gemm.summaries)
    expected = rows(a=1, b=9, c=4, **{"geometric mean": pytest.approx(2)}, worst=4)
    expected[1]["machine"] = old
    assert json.loads(path.read_text()) == {
        "other": {"machine": old, "rows": rows(a=7)},
        "gemm": {"machine": new, "rows": expected},
    }


def logged(log, name, fault=None):
    """A job that notes its two phases in a file."""

    def note(phase):
        with log.open("a") as file:
            print(phase, name, file=file)

    def measure():
        note("time")
        if fault == "dies":
            os._exit(1)
        return [{"name": name}]

    note("compile")
    if fault == "hangs":
        threading.Event().wait()
    if fault == "too large" or (fault == "crowded" and "time" not in log.read_text()):
        raise torch.OutOfMemoryError("CUDA out of memory")
    return measure


@pytest.mark.slow
def test_all_jobs_compile_before_any_is_timed_and_a_failure_keeps_the_others(tmp_path):
    log, faults = tmp_path / "log", {"a": "dies", "b": "crowded", "c": "too large", "d": None}
    jobs = {name: functools.partial(logged, log, name, fault) for name, fault in faults.items()}
    found = dict(turns.in_turn(jobs, 4))
    assert found.pop("a") == [{"error": "the process died"}]
    assert "OutOfMemoryError" in found.pop("c")[0]["error"]
    assert found == {"b": [{"name": "b"}], "d": [{"name": "d"}]}
    assert log.read_text().splitlines()[4:6] == ["time a", "time d"]


@pytest.mark.slow
def test_a_job_that_hangs_is_given_up(tmp_path):
    jobs = {"a": functools.partial(logged, tmp_path / "log", "a", "hangs")}
    assert dict(turns.in_turn(jobs, 1, patience=0.1)) == {"a": [{"error": "no answer in 0.1 s"}]}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the command on some tables, whose jobs are just their rows, in this process."""

    def run(parts, *arguments):
        monkeypatch.setattr(tables, "TABLES", parts)
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--json", str(tmp_path / "figures.json"), *arguments])
        tables.main()

    monkeypatch.setattr(tables, "in_turn", lambda jobs, *_: ((key, job()) for key, job in jobs.items()))
    monkeypatch.setattr(tables, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return run


def ratios_in(folder):
    saved = json.loads((folder / "figures.json").read_text())
    return {(name, row["workload"]): row["ratio"] for name, table in saved.items() for row in table["rows"]}


def test_what_fails_keeps_its_earlier_figures_and_is_named(run, tmp_path, capsys):
    one, two = (lambda: [{"ratio": 1}]), (lambda: [{"ratio": 2}])
    run({"cpu": lambda: [{"workload": "a", "ratio": 1}], "jobs-cpu": {"b": one, "c": one}}, "--only", "cpu", "jobs-cpu")
    with pytest.raises(SystemExit, match="1"):
        failing = {"cpu": lambda: 1 / 0, "jobs-cpu": {"b": lambda: [{"error": "no room"}], "c": two}}
        run(failing, "--only", *failing)
    assert ratios_in(tmp_path) == {("cpu", "a"): 1, ("jobs-cpu", "b"): 1, ("jobs-cpu", "c"): 2}
    assert capsys.readouterr().err.endswith("ZeroDivisionError('division by zero')\njobs-cpu: b: no room\n")


def test_only_the_chosen_rows_run_and_each_is_saved_before_the_next(run, tmp_path):
    jobs = {"a": pytest.fail, "b": lambda: [{"ratio": 1}], "c": functools.partial(sys.exit, "stopped")}
    with pytest.raises(SystemExit, match="stopped"):
        run({"cpu": pytest.fail, "jobs-cpu": jobs}, "--rows", "cpu: [bc]")
    assert ratios_in(tmp_path) == {("jobs-cpu", "b"): 1}


def test_a_pattern_that_matches_no_row_is_refused(run, capsys):
    with pytest.raises(SystemExit, match="1"):
        run({"cpu": {"a": pytest.fail}}, "--rows", "z")
    assert "matches 'z'" in capsys.readouterr().err
