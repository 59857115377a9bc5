import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).resolve().parents[2] / "examples" / "demo.py"


def test_the_demo_fuses_and_matches_eager():
    output = subprocess.check_output([sys.executable, DEMO], text=True)
    before = int(re.search(r"Before: (\d+)", output)[1])
    kernels, calls = map(int, re.search(r"After: +(\d+) kernels and (\d+)", output).groups())
    assert kernels > 0 and kernels + calls < before
    eager, ours = map(float, re.search(r"float64: eager (\S+), mlc (\S+)\)", output).groups())
    assert ours <= 3 * eager + 1e-6
