"""Whole programs, in processes of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TINY = ["layers=1", "width=32", "heads=2", "seq_len=16", "batch_size=8", "val_batches=2", "dtype=float32"]


def python(*arguments, devices):
    environment = os.environ | {"CPU_NUM_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_learns_under_torch_xlas_launcher():
    losses = list(map(float, re.findall(r"loss (\S+)", python(ROOT / "examples/with_xla.py", devices=2))))
    assert losses[-1] < losses[0] / 4


def test_train_follows_the_cpus_run_and_resumes_there(tmp_path):
    def train(out, *settings):
        command = ["-m", "fp8_distopt", "train", "--out", tmp_path / out, *TINY, "warmup_steps=2", *settings]
        said = python(*command, "sample_length=20", devices=1)
        rows = map(json.loads, (tmp_path / out / "metrics.jsonl").read_text().splitlines())
        return said, [row["loss"] for row in rows]

    said, losses = train("xla", "--nproc", 2, "device=xla", "steps=12")
    assert "FP8 casts in software; FP8 matmuls emulated in float32; collectives: staged" in said
    said, expected = train("cpu", "steps=12")
    assert "1 cpu rank" in said  # auto passes over XLA's CPU device
    assert losses == pytest.approx(expected, rel=5e-3) and losses[-1] < losses[0] - 0.5
    _, resumed = train("xla", "device=cpu", "steps=14")
    assert resumed[:12] == losses and len(resumed) == 14 and resumed[-1] < losses[0] - 0.5


COMPILED = """
import pytest, torch, torch_xla, fp8_distopt as fd
model = torch.nn.Linear(4, 4).to(torch_xla.device())
optimizer = fd.DistributedAdam(model.parameters())
torch.compile(model, backend="openxla")(torch.ones(2, 4, device=model.weight.device)).sum().backward()
print(pytest.raises(fd.UsageError, optimizer.step).value)
"""


def test_dynamos_bridge_is_refused():
    assert "openxla" in python("-c", COMPILED, devices=1)
