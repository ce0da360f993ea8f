import json
import os
import re
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_distopt.bench import convergence
from fp8_distopt.bench.baselines.mixed_precision import EmulatedBf16Matmuls, MixedPrecisionOptimizer
from fp8_distopt.bench.traffic import Traffic
from fp8_distopt.cli import main
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.trainer import Trainer

CPU = torch.device("cpu")
TINY = ["layers=1", "width=32", "heads=2", "seq_len=16", "steps=12", "warmup_steps=1", "val_interval=6"]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_baseline_is_the_same_optimizer_under_bf16_weights(optimizer):
    config = TrainConfig(layers=1, width=32, seq_len=16, fp8=False, optimizer=optimizer)
    baseline, plain = (
        Trainer(config, torch.device("cpu"), *make) for make in ([MixedPrecisionOptimizer], [])
    )
    batch = torch.randint(256, (config.batch_size, 17))
    losses = [[trainer.step(batch, 1e-2).item() for _ in range(5)] for trainer in (baseline, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3) and losses[0][-1] < losses[0][0] - 0.2
    weight = baseline.model.blocks[0].qkv.weight
    assert torch.equal(weight, weight.bfloat16().float())


def test_emulated_products_give_the_step_of_torchs_muon_without_a_bf16_matmul():
    dtypes = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__:
                dtypes.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    native, emulated = torch.zeros(2, 24, 16)
    native.grad = emulated.grad = torch.randn(24, 16)
    torch.optim.Muon([native], ns_steps=2).step()
    with Record(), EmulatedBf16Matmuls():
        torch.optim.Muon([emulated], ns_steps=2).step()
    assert dtypes == {torch.float32}
    assert (emulated - native).norm() < 1e-3 * native.norm()  # without the roundings, ten times that


def test_a_sweep_trains_the_baseline_at_each_rate(tmp_path, capsys):
    words = ["--rates", "1e-4,1e-2", "--nproc", "1", "--out", str(tmp_path), "optimizer=muon", "device=cpu"]
    assert main(["bench", "convergence", *words, *TINY, "val_batches=1"]) == 0
    losses = json.loads((tmp_path / "sweep.json").read_text())["validation_loss"]
    assert losses["lr=0.01"][0]["12"] < losses["lr=0.0001"][0]["12"] - 0.5
    assert "The best is lr=0.01. It is at the edge of the sweep, so try higher" in capsys.readouterr().out


def test_a_diverged_run_is_not_the_best_of_a_sweep():
    assert convergence.describe_best_rate({3: float("nan"), 1: 2.0, 2: 1.5}) == "The best is lr=2."


@pytest.mark.slow
def test_a_preset_among_the_keys_is_the_only_variant(tmp_path):
    words = ["--seeds", "1", "--nproc", "1", "--out", str(tmp_path), "optimizer=muon", "precision=compact"]
    assert main(["bench", "convergence", *words, *TINY, "val_batches=1", "device=cpu", "kernels=torch"]) == 0
    losses = json.loads((tmp_path / "convergence.json").read_text())["validation_loss"]
    assert list(losses) == ["BF16, torch's Muon", "current, compact"]
    baseline, compact = (curve["12"] for (curve,) in losses.values())
    assert compact == pytest.approx(baseline, rel=2e-3) and compact != baseline


def check_traffic(keys, gradients, weights):
    config = TrainConfig(layers=1, width=64, seq_len=16, micro_batches=3, kernels="torch", **keys)
    trainer, traffic = Trainer(config, CPU), Traffic(2, config.micro_batches, CPU)
    with traffic.step(trainer.optimizer):
        trainer.step(torch.zeros(config.batch_size, 17, dtype=torch.long), 1e-3)
    assert f"({gradients:.3f} gradients, {weights:.3f} weights)" in str(traffic)


@pytest.mark.parametrize(
    ("keys", "gradients", "weights"),
    [({}, 4, 1), ({"shard_grads": True}, 3 * 4, 1), ({"shard_params": True}, 3 * 4, 3 * 2)],
    ids=str,
)
def test_what_is_sent_for_each_micro_batch_is_counted_each_time(ranks, keys, gradients, weights):
    ranks.run(2, check_traffic, keys=keys, gradients=gradients, weights=weights)


def test_gaps_are_paired_by_seed():
    table = convergence.format_results({"baseline": [{9: 2.0}, {9: 1.0}], "other": [{9: 2.02}, {9: 1.03}]})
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
    # The second figure includes the embeddings, which are 42% of this model and are gathered in FP32.
    assert re.search(r"current, compact: 2\.0\d+ per FP8 parameter .*; [34]\.\d+ per parameter", output), (
        output
    )
    assert "2 rank(s)" in output and all(name in output for name in losses)
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "earlier-1" / "convergence.json").read_text() == "earlier"


@pytest.mark.parametrize(
    "words",
    [
        ["convergence", "--seeds", "0"],
        ["convergence", "fp8=false"],
        ["convergence", "lr=1", "--rates", "1,2"],
        ["convergence", "--seeds", "2", "--rates", "1,2"],
        ["convergence", "wire=int4", "--nproc", "1"],
        ["convergence", "gather_changes=true", "--rates", "1,2"],
        ["convergence", "gather_changes=true", "shard_size=1"],
        ["step", "--seeds", "2"],
        ["step", "lr=1"],
    ],
)
def test_an_inapplicable_option_gives_a_one_line_error(capsys, words):
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words[1].partition("=")[0] in line
