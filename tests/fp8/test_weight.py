import contextlib
import copy
import io

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests.oracle import assert_is_cast_of, assert_same_bits, rounded_to_fp8


def make_layer():
    return fd.convert_to_fp8(nn.Linear(32, 16))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 1,
        lambda w: w.t()[3:9:2].sum(1),
        lambda w: w.t().reshape(-1),
        lambda w: torch.cat(w.chunk(2)[::-1]),
        lambda w: w.detach().clone(),
        lambda w: w.to(torch.float64),
        lambda w: torch.tensor(w.detach().cpu().numpy().copy()),
        lambda w: torch.tensor(w[2].tolist()),
    ],
)
def test_reads_see_the_dequantized_values(read, mode):
    layer = nn.Linear(32, 16)
    expected = read(rounded_to_fp8(layer.weight.detach(), torch.float8_e4m3fn).float())
    weight = fd.convert_to_fp8(layer).weight
    with mode():
        actual = read(weight)
    assert type(actual) is torch.Tensor
    assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(1000),
        lambda w: w.data.normal_(),
        lambda w: w[3].zero_(),
        lambda w: w.t()[2:5].fill_(9),
        lambda w: w.view(-1).add_(torch.arange(512)),
        lambda w: w.__setitem__((torch.tensor([1, 5]), 0), 2.0),
        lambda w: w.unbind()[1].copy_(w[0]),
        lambda w: torch.ones(16, 32, out=w.data),
        lambda w: torch._foreach_mul_([w], 3),
        lambda w: setattr(w, "data", torch.randn(16, 32)),
        nn.init.kaiming_uniform_,
        nn.init.orthogonal_,
    ],
)
def test_writes_update_the_codes_the_cache_and_the_master(write):
    layer = nn.Linear(32, 16)
    expected = layer.weight.detach().clone()
    fd.convert_to_fp8(layer)
    with torch.no_grad():
        for target in (layer.weight, expected):
            torch.manual_seed(1)
            write(target)
    assert_is_cast_of(layer.weight, expected)
    assert_same_bits(fd.DistributedAdam([layer.weight]).full_state(layer.weight)["master"], expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.t_(),
        lambda w: w.data.view(torch.int32).zero_(),
        lambda w: setattr(w, "data", torch.zeros(3)),
        lambda w: w.detach().numpy().fill(0),
    ],
)
def test_a_write_that_cannot_take_effect_raises(write):
    with pytest.raises((fd.UsageError, ValueError), match=r"FP8 weight|read-only"):
        write(make_layer().weight)


@pytest.mark.parametrize("reach", [lambda w: torch.from_dlpack(w.detach()), lambda w: w.share_memory_()])
def test_access_to_raw_memory_raises_instead_of_crashing(reach):
    with pytest.raises(RuntimeError, match=r"dense memory|shared memory"):
        reach(make_layer().weight)


def test_a_write_to_a_state_dict_entry_reaches_the_weight_until_that_changes():
    layer = make_layer()
    state = layer.state_dict()
    state["weight"].zero_()
    assert not layer.weight.any()
    layer.weight.data.add_(1)
    state["weight"].add_(2)
    with pytest.raises(fd.UsageError, match="it is a copy"):
        layer(torch.ones(32))
    state["weight"].add_(2)
    layer.load_state_dict(state)
    assert (layer.weight == 4).all() and (layer(torch.ones(32)) == 128 + layer.bias).all()


def test_small_updates_of_a_stock_optimizer_add_up():
    layer = nn.Linear(32, 16)
    expected = layer.weight.detach() - 20 * 1e-4
    optimizer = torch.optim.SGD(fd.convert_to_fp8(layer).parameters(), lr=1e-4)
    for _ in range(20):
        optimizer.zero_grad()
        layer(torch.ones(32)).sum().backward()
        optimizer.step()
    torch.testing.assert_close(layer.weight.fp8.unrounded_values(), expected)


def test_a_change_of_dtype_keeps_the_parameter_and_its_master():
    layer = nn.Linear(32, 16)
    original = layer.weight.detach().clone()
    weight = fd.convert_to_fp8(layer).weight
    assert layer.bfloat16().weight is weight
    assert (weight.dtype, layer(torch.ones(32).bfloat16()).dtype) == (torch.bfloat16, torch.bfloat16)
    assert_same_bits(fd.DistributedAdam([weight]).full_state(weight)["master"], original)
    with pytest.raises(fd.UsageError, match="convert_from_fp8"):
        make_layer().double()


def through_pickle(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_equal_and_independent(duplicate):
    layer, x = make_layer(), torch.randn(3, 32)
    twin = duplicate(layer)
    assert type(twin) is type(layer) and isinstance(twin.weight, fd.Fp8Weight)
    assert_same_bits(twin(x), layer(x))
    nn.init.zeros_(twin.weight)
    assert layer.weight.any()


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_converted_on_the_meta_device_can_be_loaded(assign):
    source = nn.Linear(32, 16)
    layer = fd.convert_to_fp8(nn.Linear(32, 16, device="meta"))
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert isinstance(layer.weight, fd.Fp8Weight)
    assert_is_cast_of(layer.weight, source.weight.detach())
