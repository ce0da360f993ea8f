"""`.data`, `detach()`, views and storages of the optimizer's parameters mean what they mean in torch."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fp8_distopt as fd
from fp8_distopt.runtime.torch_private import CAN_MOVE_STORAGES
from tests.models import batch, build, mlp, train
from tests.oracle import assert_is_cast_of, assert_same_bits, assert_same_snapshots, snapshot

KINDS = {
    "fp8": {},
    "fp8 compact": {"precision": "compact", "recipe": "mxfp8"},
    "bf16": {"recipe": None, "dtype": torch.bfloat16},
    "bf16 balanced": {"recipe": None, "dtype": torch.bfloat16, "precision": "balanced"},
    "fp32": {"recipe": None},
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def trained(kind, **options):
    model, optimizer = build(**KINDS[kind] | options)
    train(model, optimizer, 2)
    return model, optimizer


def save_while_swapped(kind, folder):
    for way in ("data", "detach", "copy_", "exchange"):
        model, optimizer = trained(kind)
        before, average = snapshot(model, optimizer), build(seed=1, **KINDS[kind])[0]
        average, params = copy.deepcopy(average), list(model.parameters())
        expected = copy.deepcopy(average.state_dict())
        kept = [p.data if way in ("data", "exchange") else p.detach() for p in params]
        kept = [values.clone() for values in kept] if way == "copy_" else kept
        for param, other, own in zip(params, average.parameters(), kept, strict=True):
            param.data.copy_(other) if way == "copy_" else setattr(param, "data", other.data)
            if way == "exchange":
                other.data = own
        model(batch(0).to(params[0].dtype))
        fd.save_checkpoint(folder, model, optimizer)
        state = optimizer.full_state_dict()["state"]
        optimizer.state_dict()
        for index, values in enumerate(expected.values()):
            torch.testing.assert_close(state[index]["master"], values.float(), rtol=2**-4, atol=1e-3)
        for param, own in zip(params, kept, strict=True):
            param.data.copy_(own) if way == "copy_" else setattr(param, "data", own)
        assert_same_snapshots(snapshot(model, optimizer), before)

        fd.load_checkpoint(folder, model, optimizer)
        assert_same_snapshots(model.state_dict(), expected)


@every_kind
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_a_save_during_a_swap_holds_the_average_and_keeps_the_trained_weights(ranks, tmp_path, size, kind):
    ranks.run(size, save_while_swapped, kind=kind, folder=tmp_path / "saved")


def step_while_swapped(kind):
    model, optimizer = trained(kind)
    weight = model[0].weight
    kept, row, first = weight.detach(), weight.data[3], weight.detach().clone()
    weight.data = torch.full_like(weight, 0.25)
    later = weight.data.t()
    train(model, optimizer, 2)
    assert torch.equal(kept, first) and torch.equal(row, first[3])
    assert torch.equal(later, weight.t()) and (weight != 0.25).any()
    weight.data = kept
    row.zero_()
    assert not weight[3].any() and torch.equal(weight[4:], first[4:])
    del later
    train(model, optimizer, 2)
    assert torch.equal(kept, weight) and weight[3].any()  # with no wait for the gather
    assert_is_cast_of(weight, optimizer.full_state(weight)["master"])


@pytest.mark.skipif(not CAN_MOVE_STORAGES, reason="this torch cannot move a storage")
@pytest.mark.parametrize("kind", ["fp8", "bf16", "fp32"])
def test_aliases_stay_with_their_values_across_steps(ranks, kind):
    ranks.run(2, step_while_swapped, kind=kind)


def test_an_old_torch_warns_that_an_alias_follows_its_parameter(monkeypatch):
    monkeypatch.setattr(fd.runtime.torch_private, "CAN_MOVE_STORAGES", False)
    model, optimizer = trained("fp32")
    _kept, model[0].bias.data = model[0].bias.data, torch.zeros(32)
    with pytest.warns(UserWarning, match="'0.bias'.*clone"):
        train(model, optimizer, 1)


def test_an_assigned_vector_is_trained_and_let_go():
    model, optimizer = trained("fp32")
    address, vector = model[7].bias.data_ptr(), nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(vector, model.parameters())
    first = vector.clone()
    train(model, optimizer, 1)
    assert torch.equal(vector, nn.utils.parameters_to_vector(model.parameters())) and (vector != first).any()
    model[7].bias.data = torch.zeros(7)
    train(model, optimizer, 1)
    assert model[7].bias.data_ptr() == address and model[7].bias.all()


@every_kind
@pytest.mark.parametrize("can_move", sorted({False, CAN_MOVE_STORAGES}))
def test_two_parameters_can_swap_values_but_not_share_them(kind, can_move, monkeypatch):
    monkeypatch.setattr(fd.runtime.torch_private, "CAN_MOVE_STORAGES", can_move)
    model, optimizer = trained(kind, lr=0.0)
    a, b = model[0].weight, model[2].weight
    first, second = a.detach().clone(), b.detach().clone()
    a.data, b.data = b.data, a.data
    train(model, optimizer, 1)
    assert torch.equal(a, second) and torch.equal(b, first)
    a.data = b.data
    with pytest.raises(fd.UsageError, match=r"'0.weight' was set to that of '2.weight'"):
        train(model, optimizer, 1)
    a.data = a.data.clone()
    train(model, optimizer, 1)
    assert torch.equal(a, first) and torch.equal(b, first)


def in_inference_mode(model, values):
    with torch.inference_mode():
        model.state_dict()["0.weight"].copy_(values)


def directly_in_inference_mode(model, values):
    with torch.inference_mode():
        model[0].weight.copy_(values)


def through_the_assigned_tensor(model, values):
    model[0].weight.data = assigned = torch.zeros_like(values)
    model(batch(0))
    assigned.data.add_(values)


def after_a_forward(model, values):
    state = model.state_dict()
    model(batch(0))
    state["0.weight"].data.copy_(values)


@pytest.mark.parametrize(
    "write",
    [
        lambda model, values: model.state_dict()["0.weight"].data.copy_(values),
        lambda model, values: model.state_dict()["0.weight"].numpy().__setitem__(..., values.numpy()),
        lambda model, values: model[0].weight.untyped_storage().copy_(values.untyped_storage()),
        lambda model, values: model[0]._apply(lambda t: values.clone() if t.dim() == 2 else t),
        lambda model, values: model[0]._apply(lambda t: t.copy_(values) if t.dim() == 2 else t),
        after_a_forward,
        in_inference_mode,
        directly_in_inference_mode,
        through_the_assigned_tensor,
    ],
)
@pytest.mark.parametrize("kind", ["fp8", "fp32"])
def test_an_indirect_write_reaches_the_master(write, kind):
    (model, optimizer), values = trained(kind, lr=0.0), torch.randn(32, 32)
    write(model, values)
    train(model, optimizer, 1)
    assert_same_bits(optimizer.full_state(model[0].weight)["master"], values)
    assert_is_cast_of(model[0].weight, values)


def test_a_write_to_an_entry_from_before_a_step_is_reported():
    model, optimizer = trained("fp8")
    state = model.state_dict()
    train(model, optimizer, 2)
    state["0.weight"].data[5].zero_()
    del state
    with pytest.raises(fd.UsageError, match="it is a copy"):
        train(model, optimizer, 1)
    train(model, optimizer, 1)


def test_a_state_dict_that_is_dropped_is_freed_unless_it_was_changed():
    model, _optimizer = trained("fp8")
    state = model.state_dict()
    memory = [weakref.ref(state[name].untyped_storage()) for name in ("0.weight", "2.weight")]
    state["2.weight"].data[0, 1] = 4
    del state
    assert memory[0]() is None and model[2].weight[0, 1] == 4
    model(batch(0))
    assert memory[1]() is None


@pytest.mark.parametrize("kind", ["fp8", "bf16", "fp32"])
def test_parameters_can_go_through_a_vector_in_every_step(kind):
    (model, optimizer), (twin, its_optimizer) = trained(kind), trained(kind)
    for step in range(20):
        vector = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(vector, model.parameters())
        for pair in ((model, optimizer), (twin, its_optimizer)):
            train(*pair, 1, first=step)
    assert_same_snapshots(snapshot(model, optimizer), snapshot(twin, its_optimizer))


def test_apply_scales_a_weight_and_a_conversion_does_not():
    plain = mlp()
    model = fd.convert_to_fp8(mlp())
    model._apply(lambda t: t.clone())
    assert_same_bits(model[0].weight.fp8.unrounded_values(), plain[0].weight)
    expected = 3 * model[0].weight
    assert_same_bits(model._apply(lambda t: 3 * t)[0].weight, expected)


def test_data_can_change_dtype_and_shape_before_there_is_an_optimizer():
    layer = fd.convert_to_fp8(nn.Linear(32, 16, bias=False))
    weight = layer.weight
    weight.data = values = torch.randn(48, 32).bfloat16()
    assert layer(batch(0).bfloat16()).shape == (8, 48) and torch.equal(weight, values)
    _optimizer = fd.DistributedAdam([weight])
    with pytest.raises(fd.UsageError, match="before building the optimizer"):
        weight.data = values.float()


@pytest.mark.parametrize("view", [lambda w: w.t(), lambda w: w[16:], lambda w: w.view(64, 16)[::2]])
def test_a_layer_multiplies_by_the_view_that_it_is_given(view):
    source = fd.convert_to_fp8(nn.Linear(32, 32, bias=False))
    layer, expected = fd.convert_to_fp8(nn.Linear(32, 32, bias=False)), view(source.weight.detach().clone())
    layer.weight = nn.Parameter(view(source.weight.data))
    x = batch(0, expected.shape[1])
    torch.testing.assert_close(layer(x), F.linear(x, expected))
    assert torch.equal(layer.state_dict()["weight"], expected)
    if layer.weight.is_contiguous():
        with pytest.raises(fd.ConfigError, match="same memory"):
            fd.DistributedAdam([layer.weight, source.weight])
    optimizer = fd.DistributedAdam(layer.parameters(), lr=0.1, weight_decay=0)
    layer(x).sum().backward()
    optimizer.step()
    moved = expected - 0.1 * F.linear(torch.ones(len(expected), 8), x.t()).sign()
    assert ((optimizer.full_state(layer.weight)["master"] - moved).abs() < 1e-4).float().mean() > 0.9


def through_pickle(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_of_a_sliced_parameter_has_the_slice(duplicate, kind):
    model, _optimizer = trained(kind)
    twin = duplicate(nn.Parameter(model[0].weight.data[8:16]))
    assert isinstance(twin, nn.Parameter) and twin.requires_grad and torch.equal(twin, model[0].weight[8:16])


@every_kind
def test_savers_see_separate_tensors_of_their_own_size(tmp_path, kind):
    model, _optimizer = trained(kind, model=None, bucket_cap_mb=None)
    expected = {name: param.detach().clone() for name, param in model.named_parameters()}
    detached = {name: param.detach() for name, param in model.named_parameters()}
    for tensors in (detached, dict(model.named_parameters()), model.state_dict()):
        assert all(t.untyped_storage().nbytes() == t.nbytes for t in tensors.values())
        safetensors.torch.save_file(tensors, tmp_path / "weights")
        assert_same_snapshots(safetensors.torch.load_file(tmp_path / "weights"), expected)
    safetensors.torch.save_model(model, tmp_path / "weights")
    assert_same_snapshots(safetensors.torch.load_file(tmp_path / "weights"), expected)


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["fp8", "fp32"])
def test_accelerate_saves_every_tensor(tmp_path, kind):
    accelerate = pytest.importorskip("accelerate")
    model, _optimizer = trained(kind, model=None, bucket_cap_mb=None)
    try:
        accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert_same_snapshots(safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict())


def test_a_model_in_shared_memory_goes_on_training_there():
    model, optimizer = trained("fp32")
    twin, its_optimizer = trained("fp32")
    state = model.state_dict()
    model.share_memory()
    for pair in ((model, optimizer), (twin, its_optimizer)):
        train(*pair, 2)
    assert all(param.is_shared() for param in model.parameters())
    assert_same_snapshots(state, twin.state_dict())


def test_a_pickled_weight_keeps_its_attributes():
    weight = fd.convert_to_fp8(nn.Linear(16, 16)).weight
    weight.partition_dim = 1
    assert through_pickle(weight).partition_dim == 1


def test_an_element_formats_as_a_number():
    weight = fd.convert_to_fp8(nn.Linear(16, 16)).weight
    assert f"{weight[0, 0]:.3f}" == f"{weight.dequantize()[0, 0]:.3f}"


def test_conversion_keeps_a_post_accumulate_hook():
    layer, calls = nn.Linear(32, 16), []
    layer.weight.register_post_accumulate_grad_hook(calls.append)
    fd.convert_to_fp8(layer)(batch(0)).sum().backward()
    assert len(calls) == 1 and calls[0] is layer.weight


@pytest.mark.integration
def test_conv1d_takes_its_input_by_name():
    layer = fd.convert_to_fp8(pytest.importorskip("transformers.pytorch_utils").Conv1D(16, 32))
    assert torch.equal(layer(x=batch(0)), layer(batch(0)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "bf16", "fp32"])
def test_a_gpus_parameters_have_their_own_storage_and_can_be_swapped_out(kind):
    model, optimizer = trained(kind, make=lambda seed: mlp(seed=seed).cuda(), kernels="auto")
    weight, before = model[0].weight, snapshot(model, optimizer)
    assert weight.untyped_storage().nbytes() == weight.nbytes
    assert torch.equal(through_pickle(weight.detach()), weight)
    kept, weight.data = weight.data, torch.ones_like(weight)
    assert (optimizer.full_state_dict()["state"][0]["master"] == 1).all()
    weight.data = kept
    assert_same_snapshots(snapshot(model, optimizer), before)
    weight.data = torch.ones_like(weight)
    train(model, optimizer, 1)
    assert not CAN_MOVE_STORAGES or torch.equal(kept, before["0.weight"])
