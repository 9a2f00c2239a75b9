"""Process initialization."""

import subprocess
import sys


def test_process_that_trained_exits_without_leak_warnings():
    script = (
        "from molpath_platform.startup import configure_gc; configure_gc(); "
        "import torch; torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)"
    )
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (0, "")
