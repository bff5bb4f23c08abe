"""A long wait is shown on a terminal, and nowhere else."""

import contextlib
import os
import pty
import re
import threading
import time

import pytest
import torch
from support import compiled, mixed

from bi_compile.kernels.runtime import build, progress
from bi_compile.kernels.runtime.waits import seconds_waited, waiting


class Terminal:
    def __init__(self):
        self.reader, writer = pty.openpty()
        self.file, self.received = open(writer, "w"), b""  # noqa: SIM115
        self.thread = threading.Thread(target=self._read, daemon=True)
        self.thread.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self.reader, 4096):
                self.received += data

    def wait_for(self, words):
        deadline = time.monotonic() + 60
        while words.encode() not in self.received:
            assert time.monotonic() < deadline, self.received
            time.sleep(0.01)

    def text(self):
        """All that was written. The terminal is closed."""
        self.file.close()
        self.thread.join()
        return self.received.decode()

    def visible(self):
        line = ""
        for part in self.text().split("\r"):
            line = part + line[len(part) :]
        return line.strip()


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.delenv(progress.VARIABLE, raising=False)
    for name, value in {"_display": progress._Display(), "PATIENCE": 0, "TICK": 0.01, "LONGEST_GAP": 600}.items():
        monkeypatch.setattr(progress, name, value)
    yield (terminal := Terminal())
    terminal.text()
    os.close(terminal.reader)


def test_a_wait_is_shown_and_leaves_no_text_and_no_thread(terminal):
    threads, before = threading.enumerate(), seconds_waited()
    with contextlib.redirect_stderr(terminal.file), pytest.raises(KeyboardInterrupt), waiting("Compiling a layer"):
        with waiting("Building a kernel", kernels=1):
            terminal.wait_for("] Compiling a layer")
        terminal.wait_for("1 kernel built] Compiling a layer")
        raise KeyboardInterrupt
    assert threading.enumerate() == threads and seconds_waited() > before
    assert re.match(r"\rbi_compile \[\d\d:\d\d\] ", terminal.text()) and terminal.visible() == ""


def test_a_short_wait_is_not_shown(terminal, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 600)
    with contextlib.redirect_stderr(terminal.file), waiting("Building"):
        time.sleep(0.1)
    assert terminal.text() == ""


def test_many_short_waits_are_one(terminal, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 1)
    with contextlib.redirect_stderr(terminal.file):
        for _ in range(15):
            with waiting("Building", kernels=1):
                time.sleep(0.1)
    assert re.search(r"1\d kernels built", terminal.text()) and terminal.visible() == ""


def test_a_pipe_and_the_variable_keep_it_silent(terminal, monkeypatch, capfd):
    with waiting("Building"):
        time.sleep(0.1)
    monkeypatch.setenv("BI_COMPILE_PROGRESS", "0")
    for stream in (terminal.file, None):
        with contextlib.redirect_stderr(stream), waiting("Building"):
            time.sleep(0.1)
    assert (capfd.readouterr().err, terminal.text()) == ("", "")


def test_a_cpp_build_is_a_wait_and_loading_it_is_none(terminal, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with contextlib.redirect_stderr(terminal.file):
        build.load.__wrapped__("matmul/cpu")
        before = seconds_waited()
        build.load.__wrapped__("matmul/cpu")
    assert "Building a CPU kernel (matmul)" in terminal.text() and seconds_waited() == before


@torch.enable_grad()
@torch._inductor.config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_our_graphs_show_their_stages_and_other_backends_nothing(terminal):
    @torch.compiler.assume_constant_result
    def once_tracing_is_shown():
        terminal.wait_for("step 1/4: tracing] Compiling a graph")
        return 2

    x = mixed(3, 5).requires_grad_()
    with contextlib.redirect_stderr(terminal.file):
        before = seconds_waited()
        torch.compile(lambda x: x * x, backend="aot_eager")(x).sum().backward()
        assert (terminal.received, seconds_waited()) == (b"", before)
        compiled(lambda x: x * x * once_tracing_is_shown())(x).sum().backward()
    assert "generating] Compiling a graph" in terminal.text() and "Compiling a backward graph" in terminal.text()
    assert terminal.visible() == ""
