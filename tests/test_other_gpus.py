import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import slow

pytest.importorskip("triton")


@pytest.mark.parametrize("arguments", ["90 once", slow("90"), slow("89"), slow("80")])
def test_every_kernel_compiles_and_fits_in_shared_memory(arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), *arguments.split()]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert set(run.stdout.splitlines()) == {"fits"}
