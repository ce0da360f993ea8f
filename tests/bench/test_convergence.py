import json
import os
import subprocess
import sys

import pytest
import torch

from fp8_distopt.bench import convergence
from fp8_distopt.bench.convergence import MixedPrecisionAdamW
from fp8_distopt.cli import main
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.trainer import Trainer

TINY = ["layers=1", "width=32", "heads=2", "seq_len=16", "steps=12", "warmup_steps=1", "val_interval=6"]


def test_the_baseline_is_adamw_under_bf16_weights():
    config = TrainConfig(layers=1, width=32, seq_len=16, fp8=False)
    baseline, plain = (Trainer(config, torch.device("cpu"), *make) for make in ([MixedPrecisionAdamW], []))
    batch = torch.randint(256, (config.batch_size, 17))
    losses = [[trainer.step(batch, 1e-2).item() for _ in range(5)] for trainer in (baseline, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3) and losses[0][-1] < losses[0][0] - 0.3
    weight = baseline.model.blocks[0].qkv.weight
    assert torch.equal(weight, weight.bfloat16().float())


def test_gaps_are_paired_by_seed():
    table = convergence.format_results(
        {convergence.BASELINE: [{9: 2.0}, {9: 1.0}], "other": [{9: 2.02}, {9: 1.03}]}
    )
    assert table.splitlines()[-1].split() == [
        "other",
        "1.5250",
        "1.0300",
        "2.0200",
        "+1.67%",
        "1.00%",
        "+1.00%",
        "+3.00%",
    ]


@pytest.mark.slow
def test_the_command_trains_every_variant_on_two_ranks(tmp_path):
    (tmp_path / "convergence.json").write_text("earlier")
    words = ["bench", "convergence", "--seeds", "1", "--out", tmp_path, *TINY, "val_batches=1", "device=cpu"]
    output = subprocess.check_output(
        [sys.executable, "-m", "fp8_distopt", *words],
        text=True,
        env=os.environ | {"FP8_DISTOPT_KERNELS": "torch"},
    )
    losses = json.loads((tmp_path / "convergence.json").read_text())["validation_loss"]
    finals = [curve["12"] for (curve,) in losses.values()]
    assert len(finals) == 7 and max(finals) < 1.01 * min(finals)
    assert len(set(finals)) >= 5  # powers of two round alike until a value underflows, so recipes may tie
    assert all(curve["12"] < curve["6"] for (curve,) in losses.values())
    assert "2 rank(s)" in output and all(name in output for name in losses)
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "earlier-1" / "convergence.json").read_text() == "earlier"


@pytest.mark.parametrize(
    "words",
    [
        ["convergence", "--seeds", "0"],
        ["convergence", "recipe=mxfp8"],
        ["step", "--seeds", "2"],
        ["step", "lr=1"],
    ],
)
def test_an_inapplicable_option_gives_a_one_line_error(capsys, words):
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words[1].partition("=")[0] in line
