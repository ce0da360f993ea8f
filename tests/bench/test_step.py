import dataclasses

import pytest
import torch

from fp8_distopt.bench import gpt, step
from fp8_distopt.cli import main
from fp8_distopt.fp8.module import Fp8Layer
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.gpt.trainer import build_model
from tests.oracle import assert_same_snapshots, snapshot
from tests.tiers import slow


@pytest.mark.gpu
def test_the_replayed_case_does_the_work_of_the_eager_one():
    device = torch.device("cuda", 0)
    weights, grads = ([torch.randn(64, 64, device=device) * std for _ in range(3)] for std in (0.02, 0.1))
    eager, mixed = step.OurStep(weights, grads), step.OurStep(weights, grads)
    case = mixed.replayed(device)  # whose warm-up is a step
    for run in (case.run, mixed, case.run):
        case.setup()
        run()
    for _ in range(4):
        eager.set_gradients()
        eager()
    assert_same_snapshots(*(snapshot(each.model, each.optimizer) for each in (eager, mixed)))


@pytest.mark.parametrize("baseline", ["eager", *slow("compiled")])
def test_the_stock_step_computes_the_same_result_as_ours(baseline):
    weights, grads = ([torch.randn(64, 64) * std for _ in range(3)] for std in (0.02, 0.1))
    ours, stock = step.OurStep(weights, grads), step.StockStep(weights, grads)
    for _ in range(3):
        ours.set_gradients()
        stock.set_gradients()
        ours()
        getattr(stock, baseline)()
    assert ours.optimizer.grad_norm > step.MAX_GRAD_NORM
    for number, layer in enumerate(ours.model):
        torch.testing.assert_close(ours.optimizer.full_state(layer.weight)["master"], stock.masters[number])
        assert layer.weight.scale == stock.scales[number]
        # Masters that differ in their last bit may fall on either side of a tie.
        assert (layer.weight.transposed_codes != stock.transposes[number]).sum() <= 1


@pytest.mark.slow
def test_the_command_prints_a_row_for_each_case(capsys, monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    assert (
        main(["bench", "step,tensors,formats,gpt", "--device", "cpu", "--millions", "1", "--rounds", "1"])
        == 0
    )
    output = capsys.readouterr().out
    assert all(name in output for name in (step.OURS, step.ADAMW, step.STOCK, gpt.OURS, "current, compact"))
    assert "fp8_distopt, 200 tensors" in output and "of bandwidth" in output


def test_torchao_gets_the_layers_that_we_convert():
    pytest.importorskip("torchao")
    cpu, config = torch.device("cpu"), TrainConfig(layers=1, width=32)
    theirs = gpt.with_torchao_float8(build_model(dataclasses.replace(config, fp8=False), cpu), cpu)
    ours = {name for name, layer in build_model(config, cpu).named_modules() if isinstance(layer, Fp8Layer)}
    assert ours == {name for name, layer in theirs.named_modules() if type(layer).__name__ == "Float8Linear"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fp8=false"], "does not belong"),
        (["--millions", "5"], "is only for"),
        (["--batch", "4"], "is only for bench iteration, "),
        (["--plot", "a.svg"], ".png"),
        (["--threads", "99999999999"], "out of range"),
    ],
)
def test_options_that_would_mislabel_a_result_are_rejected(capsys, words, message):
    assert main(["bench", "gpt", *words]) != 0
    assert message in capsys.readouterr().err
