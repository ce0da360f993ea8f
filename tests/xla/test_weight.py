"""An FP8 weight's operations run inside a dispatch, where XLA's views would not alias."""

import pytest
import torch
import torch_xla
from torch import nn

import fp8_distopt as fd
from tests.xla.replicas import on_replicas

VALUES = torch.randn(32, 16, generator=torch.Generator().manual_seed(1))


def through_a_view_of(copy):
    copy[1:3].zero_()
    return copy


USES = {
    "copy from the host": lambda w: w.copy_(VALUES),
    "add": lambda w: w.add_(VALUES.to(w.device)),
    "data": lambda w: w.data.mul_(2),
    "rows": lambda w: w[4:6].copy_(VALUES[:2].to(w.device)),
    "read columns": lambda w: w.t()[2:4] + 0,
    "be copied": lambda w: torch.zeros(32, 16, device=w.device).copy_(w),
    "edit a clone": lambda w: through_a_view_of(w.clone()),
    "edit a sum": lambda w: through_a_view_of(w + VALUES.to(w.device)),
}


def layer_on(device):
    torch.manual_seed(0)
    return fd.convert_to_fp8(nn.Linear(16, 32, bias=False).to(device))


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("name", USES)
def test_reads_and_writes_give_the_cpus_values(name, held):
    def use(rank, device):
        layer = layer_on(device)
        optimizer = fd.DistributedAdam(layer.parameters()) if held else None
        with torch.no_grad():
            result = USES[name](layer.weight) + 0
        master = optimizer.full_state(layer.weight)["master"] if held else layer.weight.fp8.unrounded_values()
        return result, layer.weight.dequantize(), master

    torch.testing.assert_close(on_replicas(1, use)[0], use(0, "cpu"), rtol=0, atol=0)


def test_a_strided_write_is_refused():
    with torch.no_grad(), pytest.raises(fd.UsageError, match="strided view"):
        layer_on(torch_xla.device()).weight[:, 0].zero_()


@pytest.mark.parametrize("switch", ["XLA_DISABLE_FUNCTIONALIZATION", "XLA_USE_BF16", "XLA_DOWNCAST_BF16"])
def test_switches_that_would_lose_writes_or_bits_are_refused(monkeypatch, switch):
    layer = nn.Linear(16, 16).to(torch_xla.device())
    monkeypatch.setenv(switch, "1")
    for build in (fd.convert_to_fp8, lambda layer: fd.DistributedAdam(layer.parameters())):
        with pytest.raises(fd.ConfigError, match=switch):
            build(layer)
