"""Starts the ranks that run `ranks.py`. Starting one takes seconds, so each runs all the cases."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

_SECONDS = 300


def run_ranks(folder, backend, count):
    """They share a cache, which starts empty. If one fails, the others would wait for it."""
    script = Path(__file__).with_name("ranks.py")
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    settings |= {"MLC_CACHE_DIR": str(folder / "cache"), "MLC_WORKERS": "1"}
    logs, ranks = [folder / f"rank{rank}.log" for rank in range(count)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, script, backend, folder / "store", str(rank), str(count)]
            with log.open("w") as file:
                ranks.append(
                    subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | settings)
                )
        deadline = time.monotonic() + _SECONDS
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    texts = [log.read_text() for log in logs]
    assert codes == [0] * count, "\n".join(f"--- rank {n}\n{text}" for n, text in enumerate(texts))
    assert all("every case passed" in text for text in texts)


def test_two_ranks_over_gloo(tmp_path):
    run_ranks(tmp_path, "gloo", 2)


def test_one_rank_over_nccl_on_cuda(tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA GPU")
    run_ranks(tmp_path, "nccl", 1)
