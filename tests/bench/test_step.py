import pytest
import torch

from fp8_distopt.bench import gpt, step
from fp8_distopt.cli import main


@pytest.mark.parametrize("rival", ["eager", "compiled"])
def test_the_contenders_do_the_same_work(rival):
    weights, grads = ([torch.randn(64, 64) * std for _ in range(3)] for std in (0.02, 0.1))
    ours, stock = step.OurStep(weights, grads), step.StockStep(weights, grads)
    for _ in range(3):
        ours.deliver_gradients()
        stock.restore_gradients()
        ours()
        getattr(stock, rival)()
    assert ours.optimizer.grad_norm > step.MAX_GRAD_NORM
    for number, layer in enumerate(ours.model):
        torch.testing.assert_close(ours.optimizer.full_state(layer.weight)["master"], stock.masters[number])
        assert layer.weight.scale == stock.scales[number]
        # Masters that differ in their last bit may fall on either side of a tie.
        assert (layer.weight.transposed_codes != stock.transposes[number]).sum() <= 1


def test_the_command_prints_a_row_for_each_contender(capsys, monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    assert (
        main(["bench", "step,tensors,formats,gpt", "--device", "cpu", "--millions", "1", "--rounds", "1"])
        == 0
    )
    output = capsys.readouterr().out
    assert all(name in output for name in (step.OURS, step.ADAMW, step.STOCK, gpt.OURS, "current, compact"))
    assert "fp8_distopt, 200 tensors" in output and "of bandwidth" in output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["fp8=false"], "does not belong"),
        (["--millions", "5"], "is only for"),
        (["--compile"], "is only for bench step. "),
        (["--plot", "a.svg"], ".png"),
        (["--threads", "99999999999"], "out of range"),
    ],
)
def test_what_would_mislabel_a_result_is_refused(capsys, words, said):
    assert main(["bench", "gpt", *words]) != 0
    assert said in capsys.readouterr().err
