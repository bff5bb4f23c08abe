"""Each job is an example, run as a user runs it: in a process of its own, once with bi_compile and once without."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "jobs"


@pytest.fixture
def output_of(tmp_path):
    def run(name, *arguments, launcher=(), threads=2):
        command = [sys.executable, *launcher, EXAMPLES / name, *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        assert "InvarianceWarning" not in done.stderr, done.stderr[-4000:]
        return done.stdout

    return run
