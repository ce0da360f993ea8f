import pytest
import torch

from fp8_distopt.bench import gpt, step
from fp8_distopt.cli import main
from tests.tiers import slow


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


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fp8=false"], "does not belong"),
        (["--millions", "5"], "is only for"),
        (["--compile"], "is only for bench step. "),
        (["--plot", "a.svg"], ".png"),
        (["--threads", "99999999999"], "out of range"),
    ],
)
def test_options_that_would_mislabel_a_result_are_rejected(capsys, words, message):
    assert main(["bench", "gpt", *words]) != 0
    assert message in capsys.readouterr().err
