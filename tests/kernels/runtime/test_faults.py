"""What can go wrong around a process ends in the right bits or a clear error."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flashinfer_stand_in
import pytest
import torch
from support import DEVICE, assert_same_bits, compiled, mixed, python

from bi_compile.kernels.runtime import build

PRODUCT = """
import torch
torch.manual_seed(0)
x = torch.randn(70, 300)
run = torch.compile(lambda x: (x @ x.T).softmax(-1), backend="batch_invariant", fullgraph=True)
print(hash(tuple(run(x).flatten().tolist())))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache and home, and in the place of our kernels one that builds at once."""
    for name in ("cache", "home", "sources"):
        (tmp_path / name).mkdir()
    (tmp_path / "sources" / "tiny.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(build, "SOURCES", tmp_path / "sources")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(build.ctypes, "CDLL", lambda path: Path(path))  # a loaded library must not be rewritten
    monkeypatch.setattr(build, "end_threads_before_a_fork", lambda: None)
    return tmp_path / "cache"


@pytest.fixture
def open_folder():
    """One that other users can enter, as they cannot pytest's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def load():
    return build.load.__wrapped__("tiny")


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_library_is_built_again(cache, kept):
    whole = load().read_bytes()
    load().write_bytes(whole[:kept])
    assert len(load().read_bytes()) == len(whole)


def test_a_missing_compiler_is_named(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"(?s)set CXX.*no-such-compiler"):
        load()


def test_a_full_disk_is_an_error_that_leaves_nothing_behind(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="room on the disk"):
            load()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(cache.iterdir())
    assert load().parent == cache


def test_a_read_only_cache_is_copied(cache, monkeypatch):
    built = load()
    monkeypatch.setattr(os, "access", lambda path, mode: path != cache or not mode & os.W_OK)  # root may write
    monkeypatch.setattr(build, "_compile", None)
    assert load().is_relative_to(Path.home()) and load().read_bytes() == built.read_bytes()


def test_a_read_only_cache_that_others_can_change_is_not_copied(cache, open_folder, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(open_folder))
    (open_folder / "planted").touch()
    open_folder.chmod(0o777)
    monkeypatch.setattr(os, "access", lambda path, mode: path != open_folder or not mode & os.W_OK)
    with pytest.warns(RuntimeWarning, match="another user can write"):
        assert not (load().parent / "planted").exists()


@pytest.mark.parametrize("fault", ["folder", "owner"])
def test_no_code_is_loaded_from_a_place_that_is_not_private(cache, open_folder, monkeypatch, fault):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(open_folder))
    planted = load()
    if fault != "owner":
        open_folder.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(open_folder, 12345, -1)
    else:
        pytest.skip("only root can give a folder away")
    with pytest.warns(RuntimeWarning, match="another user can write"):
        assert load() != planted
    assert Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).is_relative_to(Path.home())  # Inductor's code moves too


def test_flashinfer_is_refused_if_others_can_write_to_its_cache(open_folder, install_flashinfer):
    open_folder.chmod(0o777)
    install_flashinfer(flashinfer_stand_in.module(cache=open_folder))
    with pytest.raises(RuntimeError, match=r"(?s)another user.*FLASHINFER_WORKSPACE_BASE"):
        compiled(torch.neg, options={"attention": "flashinfer"})(mixed(3))


def test_a_new_cache_is_private_under_any_umask_and_by_a_relative_name(cache, open_folder, monkeypatch):
    monkeypatch.chdir(open_folder)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "two/levels")
    before = os.umask(0)
    try:
        assert load().parent == open_folder.resolve() / "two/levels"
    finally:
        os.umask(before)


def test_a_forked_child_has_its_parents_bits(tmp_path):
    program = """
import os, signal, torch
from bi_compile.kernels.matmul.op import matmul
torch.set_num_threads(2)
x = torch.randn(300, 300)
def work():
    return matmul(x, x, None, x.dtype, False).abs().tolist()
want = work()
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(work() != want)
print(os.waitpid(child, 0)[1], work() == want)
"""
    assert python(program, tmp_path) == ["0", "True"]


def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x @ x.mT @ x, is_causal=True).sum(-1)


@torch._dynamo.config.patch(assume_static_by_default=True)  # in torch 2.11, racing threads leave it unset
def test_threads_and_streams_share_one_model():
    run, inputs = compiled(attend, dynamic=True), [mixed(3, 2, 20 + n, 16) for n in range(8)]
    want = [run(x) for x in inputs]

    @torch.no_grad()
    def work(x):
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
            return [run(x).cpu() for _ in range(50)]

    if DEVICE == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as threads:
        for got, expected in zip(threads.map(work, inputs), want, strict=True):
            assert_same_bits(got, [expected.cpu()] * 50)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_calls_of_changing_shapes_take_no_more_memory():
    def megabytes_after(calls):
        for call in calls:
            run(x[: 3 + call % 7, :, : 17 + call % 97].clone())
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return (resident + (torch.cuda.memory_allocated() if x.is_cuda else 0)) / 1e6

    run, x = compiled(attend, dynamic=True), mixed(9, 2, 113, 16)
    before = megabytes_after(range(1000))
    assert megabytes_after(range(10_000)) < before + 8


@pytest.mark.gpu
def test_a_good_call_follows_one_that_ran_out_of_memory():
    run, x = compiled(lambda x: (x @ x.T).softmax(-1), dynamic=True), mixed(70, 40)
    want = run(x)
    with pytest.raises(torch.OutOfMemoryError):
        run(mixed(500_000, 40))
    assert_same_bits(run(x), want)


def start(folder):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", PRODUCT]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)


@pytest.mark.slow
def test_a_killed_build_and_eight_at_once_leave_a_good_cache(tmp_path):
    victim = start(tmp_path)
    while victim.poll() is None and not any(path.is_dir() for path in tmp_path.glob("tmp*")):
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    assert victim.wait() == -signal.SIGKILL
    assert not list(tmp_path.glob("bi_compile-*.so"))
    for folder in (tmp_path, tmp_path / "empty"):
        processes = [start(folder) for _ in range(8 if folder.name == "empty" else 1)]
        results = {(process.communicate()[0], process.returncode) for process in processes}
        assert results == {(start(folder).communicate()[0], 0)}
