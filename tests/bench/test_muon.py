import json
from unittest import mock

import pytest
import torch

from fp8_distopt.bench import harness
from fp8_distopt.bench.baselines.pytorch import DDP
from fp8_distopt.bench.candidate import ours
from fp8_distopt.bench.muon import Fp32Muon, MuonLinears
from fp8_distopt.bench.tasks import MismatchError, Reference
from fp8_distopt.cli import main
from fp8_distopt.optim.muon import DistributedMuon
from tests.bench.test_distributed import CPU, history_of


def test_fp32_muon_maps_each_singular_value_by_the_quintic():
    weight = torch.zeros(16, 24)
    weight.grad = torch.randn(16, 24)
    left, values, right = torch.linalg.svd(weight.grad.double(), full_matrices=False)
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    Fp32Muon([weight], lr=1).step()
    torch.testing.assert_close(weight, -(left * values @ right).float(), rtol=0, atol=1e-4)  # BF16: 1e-2


def train_each(task):
    muon = ours("", optimizer_class=DistributedMuon, ns_dtype=task.ns_dtype, kernels="torch")
    return [history_of(each.build(task, CPU), task) for each in (muon, DDP, ours("", kernels="torch"))]


@pytest.mark.parametrize("ns_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_sides_match_torchs_muon_and_adam_does_not(ranks, ns_dtype):
    task, is_bf16 = MuonLinears(3, 32, 4, ns_dtype), ns_dtype == torch.bfloat16
    reference = Reference(task, 2, CPU)
    *muons, adam = zip(*ranks.run(2, train_each, task=task), strict=True)
    for histories in muons:
        assert reference.check(histories, is_bf16) < (0.02 if is_bf16 else 1e-4)
    with pytest.raises(MismatchError, match="Muon's"):
        reference.check(adam, is_bf16)


@pytest.mark.slow
def test_the_command_says_that_the_fp32_baseline_is_changed(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    words = ["--device", "cpu", "--millions", "0.03", "--rounds", "1", "--json", str(tmp_path / "a.json")]
    with mock.patch.object(harness, "_MAX_ITERATIONS_PER_SAMPLE", 2):
        assert main(["bench", "muon-fp32", *words]) == 0
    first, ddp = json.loads((tmp_path / "a.json").read_text())["benchmarks"]["muon-fp32"]["rows"]
    speedup = ddp["median_seconds"] / first["median_seconds"]
    assert (
        f"{speedup:.2f} times as fast as DDP, torch's Muon with its cast changed" in capsys.readouterr().out
    )
