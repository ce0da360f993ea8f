"""Adapters over a frozen base of FP8 or packed integers."""

import copy
import gc
import runpy
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_distopt as fd
from tests.models import loss_of, train
from tests.oracle import Oracle, assert_same_bits, assert_same_snapshots, rank, rounded_to_fp8, snapshot

WIDTH, ADAPTER_RANK = 32, 16  # both are eligible for FP8


@pytest.fixture(autouse=True)
def _plain_kernels(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")


class Int4Linear(nn.Module):
    """Two values in each byte, and a scale for each row."""

    def __init__(self, as_buffers):
        super().__init__()
        packed = torch.randint(256, (WIDTH, WIDTH // 2), dtype=torch.uint8)
        for name, tensor in (("packed", packed), ("scales", torch.rand(WIDTH, 1).half() / 16)):
            setattr(self, name, nn.Buffer(tensor) if as_buffers else nn.Parameter(tensor, False))

    def forward(self, x):
        values = torch.stack([self.packed >> 4, self.packed & 15], dim=2).flatten(1)
        return F.linear(x, (values.to(x) - 8) * self.scales)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.base = base
        self.down, self.up = nn.Linear(WIDTH, ADAPTER_RANK, False), nn.Linear(ADAPTER_RANK, WIDTH, False)

    def forward(self, x):
        return (self.base(x) + self.gain * self.up(self.down(x))).tanh()


def adapted(base, seed=0):
    def layer():
        if base.startswith("int4"):
            return Int4Linear(as_buffers=base == "int4 buffers")
        linear = nn.Linear(WIDTH, WIDTH)
        return (fd.convert_to_fp8(linear) if base == "converted first" else linear).requires_grad_(False)

    torch.manual_seed(seed)
    model = nn.Sequential(Adapted(layer()), Adapted(layer()))
    return fd.convert_to_fp8(model, frozen=True) if base == "frozen first" else model


def base_of(model):
    tensors = [*model[0].base.state_dict(keep_vars=True).values(), *model[1].base.parameters()]
    parts = [(t.codes, t.scale) if isinstance(t, fd.Fp8Weight) else (t,) for t in tensors]
    return {index: tensor.detach().clone() for index, tensor in enumerate(sum(parts, ()))}


def masters_of(model):
    return [p.fp8.master for p in model.parameters() if isinstance(p, fd.Fp8Weight) and p.fp8.master]


def fine_tune(folder, base, everything):
    def start(seed):
        model = adapted(base, seed + rank())  # rank 0's values must reach the other
        params = [param for param in model.parameters() if everything or param.requires_grad]
        optimizer = fd.DistributedAdam(params, lr=1e-2, model=model)
        assert not masters_of(model)
        return model, optimizer

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FP8_DISTOPT_KERNELS", "torch")
        first_ranks = adapted(base, seed=0)
        model, optimizer = start(seed=0)
        assert_same_snapshots(model.state_dict(), first_ranks.state_dict())
        oracle, before = Oracle(model, lr=1e-2), base_of(model)
        assert len(oracle.masters) == 6
        for step in range(3):
            oracle.observe(loss_of(model, step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            oracle.step()
        oracle.check(optimizer)
        assert_same_snapshots(base_of(model), before)

        held, alone = optimizer.memory_report(), fd.DistributedAdam(copy.deepcopy(trainable(model)))
        for kind in ("weights", "gradients", "masters", "moments"):
            assert held["held"][kind] == alone.memory_report()["held"][kind], kind
        assert held["sent"]["gradients"] == alone.memory_report()["sent"]["gradients"]
        assert held["sent"]["weights"] == alone.memory_report()["sent"]["weights"]

        fd.save_checkpoint(folder, model, optimizer)
        resumed, resumed_optimizer = start(seed=5)
        fd.load_checkpoint(folder, resumed, resumed_optimizer)
        assert not masters_of(resumed)
        for pair in ((model, optimizer), (resumed, resumed_optimizer)):
            train(*pair, steps=1, first=3)
        assert_same_snapshots(snapshot(resumed, resumed_optimizer), snapshot(model, optimizer))


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


@pytest.mark.parametrize("everything", [True, False], ids=["all parameters", "adapters only"])
@pytest.mark.parametrize("base", ["frozen first", "converted first", "int4 parameters", "int4 buffers"])
def test_only_the_adapters_train_and_have_state(ranks, tmp_path, base, everything):
    ranks.run(2, fine_tune, folder=tmp_path / "saved", base=base, everything=everything)


@pytest.mark.parametrize("recipe", ["current", "delayed", "blockwise", "mxfp8"])
def test_frozen_flag_converts_the_base_and_frees_its_old_values(recipe):
    model = adapted("plain")
    weight = model[0].base.weight
    memory, values = weakref.ref(weight.untyped_storage()), weight.clone()
    fd.convert_to_fp8(model, recipe, frozen=True)
    converted = [name for name, param in model.named_parameters() if isinstance(param, fd.Fp8Weight)]
    assert converted == ["0.base.weight", "1.base.weight"] and not weight.requires_grad
    gc.collect()
    assert memory() is None
    expected = rounded_to_fp8(values, torch.float8_e4m3fn, weight.fp8.recipe.weight_block)
    assert_same_bits(weight.dequantize(), expected.float())
    loss_of(model, 0).backward()
    assert model[0].down.weight.grad.any() and weight.grad is None


def test_the_default_says_how_to_convert_a_frozen_model(caplog):
    layer = fd.convert_to_fp8(nn.Linear(16, 16).requires_grad_(False))
    assert type(layer) is nn.Linear and "frozen=True" in caplog.text
    with pytest.raises(fd.ConfigError, match="filter="):
        fd.convert_to_fp8(layer, frozen=["weight"])


def test_first_forward_frees_masters_if_the_optimizer_never_sees_the_base():
    model = adapted("converted first")
    optimizer = fd.DistributedAdam(trainable(model))
    with torch.no_grad():
        loss_of(model, 0)
    assert len(masters_of(model)) == 2
    train(model, optimizer, 1)
    assert not masters_of(model)


@pytest.mark.parametrize("way", ["in place", "assigned", "to_empty"])
def test_loading_a_frozen_base_creates_no_master(way):
    source = adapted("plain", seed=1)
    with torch.device("cpu" if way == "in place" else "meta"):
        model = adapted("frozen first")
    if way == "to_empty":
        for weight in model.to_empty(device="cpu").parameters():
            nn.init.uniform_(weight)
        loss_of(model, 0)
    model.load_state_dict(copy.deepcopy(source.state_dict()), assign=way == "assigned")
    assert not masters_of(model)
    assert_same_snapshots(model.state_dict(), fd.convert_to_fp8(source, frozen=True).state_dict())


@pytest.mark.parametrize("way", ["moving average", "AdamW", "fused AdamW"])
def test_small_updates_add_up_across_frozen_forwards(way):
    layer, x = fd.convert_to_fp8(nn.Linear(16, 16, bias=False)), torch.ones(1, 16)
    first = layer.weight.fp8.unrounded_values().clone()
    optimizer = torch.optim.AdamW(layer.parameters(), 1e-4, weight_decay=0, fused=way == "fused AdamW")
    for _ in range(20):
        if way == "moving average":
            layer.weight.data.sub_(1e-4)
        else:
            nn.functional.linear(x, layer.requires_grad_().weight).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        layer.requires_grad_(False)(x)
    torch.testing.assert_close(layer.weight.fp8.unrounded_values(), first - 2e-3)


@pytest.mark.parametrize("given", ["all", "trainable"])
def test_a_checkpoint_keeps_a_moving_averages_master(tmp_path, given):
    def start():
        model = fd.convert_to_fp8(nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(2)))
        model[0].requires_grad_(False).weight.sub_(1e-4)
        return model, fd.DistributedAdam((model if given == "all" else model[1]).parameters(), model=model)

    (saved, first), (loaded, second) = start(), start()
    fd.save_checkpoint(tmp_path / "a", saved, first)
    fd.load_checkpoint(tmp_path / "a", loaded, second)
    loaded[0](torch.ones(1, 16))
    assert torch.equal(loaded[0].weight.fp8.master.read(), saved[0].weight.fp8.master.read())
    assert torch.equal(loaded[0].weight.codes, saved[0].weight.codes)


def alternate(given):
    torch.manual_seed(0)
    model = fd.convert_to_fp8(nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(2)))
    first = model[0].weight.fp8.unrounded_values().clone()
    for phase in range(5):
        model.requires_grad_(False)[phase % 2].requires_grad_()
        params = (model if given == "all" else model[phase % 2]).parameters()
        optimizer = fd.DistributedAdam(params, 1e-4, weight_decay=0, model=model, kernels="torch")
        sum(layer(torch.ones(1, 32)).sum() for layer in model).backward()
        optimizer.step()
    torch.testing.assert_close(optimizer.full_state(model[0].weight)["master"], first - 3e-4)


@pytest.mark.parametrize("given", ["all", "trainable"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_trained_weight_keeps_its_master_through_a_phase_in_which_it_is_frozen(ranks, size, given):
    ranks.run(size, alternate, given=given)


class Packed(torch.Tensor):
    """A wrapper that looks like FP32 and holds integers, as torchao's tensors do."""

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Packed(args[0].codes)
        return func(*(arg.codes / 64 if isinstance(arg, Packed) else arg for arg in args), **kwargs or {})


def test_frozen_wrapper_tensor_is_rejected_and_can_be_excluded():
    model = adapted("plain")
    model[0].base.weight = nn.Parameter(Packed(torch.randint(-8, 8, (WIDTH, WIDTH)).char()), False)
    with pytest.raises(fd.ConfigError, match=r"'0.base.weight' is a Packed.* Leave it out"):
        fd.DistributedAdam(model.parameters(), model=model)
    oracle, optimizer = Oracle(model), fd.DistributedAdam(trainable(model), model=model)
    oracle.observe(loss_of(model, 0)).backward()
    optimizer.step()
    oracle.step()
    oracle.check(optimizer)


def test_the_example_learns(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lora.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 10
