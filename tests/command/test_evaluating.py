"""`bi-compile lm-eval` without the harness. tests/jobs runs it with the real one."""

import sys

from typer.testing import CliRunner

from bi_compile.command.app import app


def test_a_missing_harness_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    result = CliRunner().invoke(app, ["lm-eval", "--tasks", "mine", "--help"], catch_exceptions=False)
    assert result.exit_code == 2 and "pip install 'lm-eval[hf]'" in result.stderr
