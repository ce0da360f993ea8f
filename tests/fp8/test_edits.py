"""In-place edits of FP8 weights, against the same edits of plain tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import fp8_distopt as fd
from fp8_distopt.runtime import devices
from tests.models import batch, build, mlp, train
from tests.oracle import (
    assert_is_cast_of,
    assert_same_bits,
    assert_same_snapshots,
    rank,
    rounded_to_fp8,
    snapshot,
)
from tests.replay import capture

on_1_and_2_ranks = pytest.mark.parametrize("size", [1, 2])
E4M3 = torch.float8_e4m3fn


def trained(**options):
    model, optimizer = build(weight_decay=0, **options)
    train(model, optimizer, 2)
    return model, optimizer, model[0].weight


def master_of(optimizer, weight):
    return optimizer.full_state(weight)["master"]


def step_in_place(model, optimizer):
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, 1)


def noise(seed, like, size=0.02):
    return (torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)) * size).to(like.dtype)


DECAYS = [
    lambda w: w.data.mul_(0.999),
    lambda w: w.data.add_(w.data, alpha=-0.001),
    lambda w: torch._foreach_mul_([w.data], 0.999),
    lambda w: torch.mul(w.data, 0.999, out=w.data),
    lambda w: w.data.copy_(w.data * 0.999),
    lambda w: setattr(w, "data", w.data - 0.001 * w.data),
]


def decay(between):
    for number, apply in enumerate(DECAYS):
        model, optimizer, weight = trained(bucket_cap_mb=1)
        before, master, count = weight.detach().clone(), master_of(optimizer, weight), 25 if number else 200
        for _ in range(count):
            apply(weight)
            if between == "forward":
                model(batch(0))
            elif between == "step":
                weight.grad = torch.zeros(32, 32)
                optimizer.param_groups[0]["lr"] = 0.0
                optimizer.step()
            elif between == "idle step":
                optimizer.step()
        if between == "nothing":
            torch.testing.assert_close(weight.clone(), before * 0.999**count)
        elif count == 200:  # enough to show through FP8's rounding
            assert float(weight.data.norm() / before.norm()) == pytest.approx(0.819, abs=0.01)
        torch.testing.assert_close(
            master_of(optimizer, weight), master * 0.999**count, rtol=1e-5 if number < 4 else 4e-3, atol=0
        )


@pytest.mark.parametrize(("size", "between"), [(1, "nothing"), (2, "forward"), (2, "step"), (1, "idle step")])
@pytest.mark.slow
def test_decay_by_hand_adds_up(ranks, size, between):
    ranks.run(size, decay, between=between)


@pytest.mark.parametrize("held", [False, True])
def test_a_truncated_normal_is_drawn_as_for_a_plain_weight(held):
    model, optimizer = build() if held else (fd.convert_to_fp8(mlp()), None)
    for tensor in (model[0].weight, expected := torch.empty(32, 32)):
        torch.manual_seed(1)
        tensor.data.uniform_(-1, 1).erfinv_().mul_(0.03)
    assert_same_bits(model[0].weight, expected)
    assert_is_cast_of(model[0].weight, expected)
    optimizer = optimizer or fd.DistributedAdam(model.parameters())
    step_in_place(model, optimizer)
    assert optimizer.skipped_steps == 0 and torch.equal(master_of(optimizer, model[0].weight), expected)


def undo(precision, recipe, dtype):
    model, optimizer, weight = trained(precision=precision, recipe=recipe, dtype=dtype)
    before = snapshot(model, optimizer)
    for cycle in range(100):
        if cycle % 2 and rank():  # none of it is collective
            continue
        change = noise(cycle, weight)
        weight.data.add_(change).mul_(3)
        if cycle % 10 == 0:
            model(batch(0).to(dtype))
        weight.data.div_(3).sub_(change)
    assert_same_snapshots(snapshot(model, optimizer), before)

    for cycle in range(20):  # the steps make each half a chain of its own
        weight.data.add_(noise(cycle // 2, weight), alpha=(-1) ** cycle)
        step_in_place(model, optimizer)
    rounding = 2**-12 if precision == "compact" else 2**-20
    torch.testing.assert_close(master_of(optimizer, weight), before["0.weight/master"], rtol=0, atol=rounding)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "precision", "recipe", "dtype"),
    [
        (1, "full", "current", torch.float32),
        (2, "full", "delayed", torch.bfloat16),
        (2, "compact", "blockwise", torch.float32),
        (2, "balanced", "mxfp8", torch.bfloat16),
    ],
)
def test_an_edit_that_is_undone_leaves_no_drift(ranks, size, precision, recipe, dtype):
    ranks.run(size, undo, precision=precision, recipe=recipe, dtype=dtype)


def shrink_and_mask():
    model, optimizer, weight = trained()
    expected, mask = master_of(optimizer, weight), noise(0, weight) > 0
    for tensor in (weight.data, expected):
        tensor.mul_(1e-3).mul_(mask).clamp_(max=1e-4)[3].masked_fill_(mask[0], 2e-5)
    step_in_place(model, optimizer)
    assert_same_bits(master_of(optimizer, weight).abs(), expected.abs())


def test_a_max_norm_constraint_shrinks_the_master_too():
    _model, optimizer, weight = trained()
    expected = master_of(optimizer, weight).renorm(2, 0, 1e-3)
    weight.data.renorm_(2, 0, 1e-3)
    torch.testing.assert_close(master_of(optimizer, weight), expected, rtol=0.15, atol=0)


@on_1_and_2_ranks
def test_elementwise_edits_are_exact_on_the_master(ranks, size):
    ranks.run(size, shrink_and_mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("base", ["frozen", "frozen later", "held"])
@pytest.mark.parametrize("way", ["+=", "addmm_", "assigned"])
def test_a_merged_base_is_exact_and_unmerging_frees_it(way, base, dtype):
    layer = nn.Linear(32, 16, bias=False, dtype=dtype).requires_grad_(base == "frozen later")
    weight = fd.convert_to_fp8(layer, frozen=base != "frozen later").requires_grad_(False).weight
    _optimizer = base == "held" and fd.DistributedAdam([weight, nn.Parameter(torch.ones(1))])
    x, up, down = (
        batch(0).to(dtype),
        noise(1, torch.empty(16, 1, dtype=dtype), 0.1),
        noise(2, weight[:1], 0.1),
    )
    output, values, codes = layer(x), weight.clone(), weight.codes.clone()
    for _ in range(100):
        if way == "+=":
            weight.data += up @ down
        elif way == "addmm_":
            weight.addmm_(up, down)
        else:
            weight.data = weight.data + up @ down
        torch.testing.assert_close(
            layer(x), x @ (values + up @ down).t(), rtol=0, atol=torch.finfo(dtype).eps * 2
        )
        weight.addmm_(up, down, alpha=-1) if way == "addmm_" else weight.data.sub_(up @ down)
    assert weight.fp8.edit is None and weight.fp8.master is None
    assert torch.equal(weight.codes, codes) and torch.equal(layer(x), output)


def resume_merged(folder):
    def start():
        model = mlp()
        fd.convert_to_fp8(model[:3].requires_grad_(False), frozen=True)
        return model

    model = start()
    for layer in (model[0], model[2]):
        layer.weight.add_(noise(0, layer.weight, 1e-3) * (1 + rank()))  # rank 0's must reach the other
    expected = model[0].weight.clone()
    torch.distributed.broadcast(expected, 0)
    pairs = [(m, fd.DistributedAdam(m[1:].parameters(), model=m)) for m in (model, start())]
    fd.save_checkpoint(folder, *pairs[0])
    fd.load_checkpoint(folder, *pairs[1])
    for other in (model, pairs[1][0], copy.deepcopy(model)):
        assert torch.equal(other[0].weight, expected) and torch.equal(other(batch(0)), model(batch(0)))
        assert torch.equal(other[0](torch.eye(32)), expected.t() + other[0].bias)


def test_a_merged_base_survives_a_broadcast_a_checkpoint_and_a_copy(ranks, tmp_path):
    ranks.run(2, resume_merged, folder=tmp_path / "saved")


def test_compiled_code_follows_a_merge_and_an_edit():
    layer = fd.convert_to_fp8(nn.Linear(32, 16).requires_grad_(False), frozen=True)
    compiled, change = torch.compile(layer, backend="aot_eager", fullgraph=True), noise(0, layer.weight, 1e-3)
    for sign in (0, 1, 1, -2):
        layer.weight.add_(change, alpha=sign)
        torch.testing.assert_close(compiled(batch(0)), layer(batch(0)), rtol=0, atol=1e-6)


def through_state_dicts(average, model):
    for ours, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        ours.copy_(0.9 * ours + 0.1 * theirs)


def through_a_load(average, model):
    average.load_state_dict({k: v.lerp(model.state_dict()[k], 0.1) for k, v in average.state_dict().items()})


def through_data(average, model):
    for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
        ours.data = 0.9 * ours.data + 0.1 * theirs.data


def in_two_steps(average, model):
    for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
        ours.data.mul_(0.9).add_(theirs.data, alpha=0.1)


def average_on_one_rank():
    model, optimizer, _ = trained(lr=3e-3)
    options = [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.9)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)},
    ]
    updates = [through_state_dicts, through_a_load, through_data, in_two_steps]

    def dense():
        return fd.convert_from_fp8(copy.deepcopy(model))

    stock = [[swa_utils.AveragedModel(m, **o) for m in (model, dense())] for o in options * (rank() == 0)]
    by_hand = [(update, copy.deepcopy(model), dense()) for update in updates * (rank() == 0)]
    for step in range(8):
        train(model, optimizer, 1, first=step)
        for ours, theirs in stock:
            ours.update_parameters(model), theirs.update_parameters(dense())
            ours(batch(0))
        for update, ours, theirs in by_hand:
            update(ours, model), update(theirs, dense())
            ours(batch(0))
    for *_, ours, theirs in (*stock, *by_hand):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-7)


@on_1_and_2_ranks
def test_an_average_is_that_of_a_dense_copy(ranks, size):
    ranks.run(size, average_on_one_rank)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_slow_average_of_an_untrained_copy_is_not_taken_for_an_undone_edit(dtype):
    average = fd.convert_to_fp8(nn.Linear(32, 32, dtype=dtype)).weight.data
    expected = average.fp8.unrounded_values().float().clone()
    target = (expected + noise(0, expected, 0.005)).to(dtype)
    for tensor in (average, expected):
        for _ in range(20):
            tensor.mul_(0.9999).add_(target, alpha=0.0001)
    assert_same_bits(average.fp8.unrounded_values(), expected)


def test_a_foreach_average_takes_bf16_weights_beside_plain_ones():
    model = fd.convert_to_fp8(mlp().bfloat16())
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
    for seed in (0, 1):
        average.update_parameters(mlp(seed=seed).bfloat16())
    for ours, *ends in zip(*(m.parameters() for m in (average, mlp(seed=0), mlp(seed=1))), strict=True):
        torch.testing.assert_close(ours.float(), ends[0].lerp(ends[1], 0.25), rtol=0, atol=2**-9)


def evaluate_alone_between_edits():
    model, optimizer, weight = trained()
    for first in (lambda: weight.data.add_(noise(0, weight)), lambda: weight.data.copy_(noise(1, weight))):
        first()
        if rank() == 0:
            with torch.no_grad():
                model(batch(0))
        weight.data.copy_(weight.data * 0.9).mul_(0.9)
        optimizer.check_replicas()


def hand_over_an_edit():
    model, optimizer, weight = trained()
    expected, twin = master_of(optimizer, weight) * 0.9, copy.deepcopy(model)
    twin[0].weight.data.mul_(0.9)
    assert_same_bits(master_of(fd.DistributedAdam(twin.parameters()), twin[0].weight), expected)
    if rank() == 0:
        weight.data.copy_(noise(0, weight, 0.1))
    assert_same_bits(master_of(fd.DistributedAdam(model.parameters()), weight), noise(0, weight, 0.1))


@pytest.mark.parametrize("program", [evaluate_alone_between_edits, hand_over_an_edit])
def test_ranks_agree_after_edits(ranks, program):
    ranks.run(2, program)


@pytest.mark.parametrize("base", ["frozen", "trained", "merged"])
def test_two_merges_are_undone_by_deltas_that_were_rounded_to_bf16(base):
    model = trained(dtype=torch.bfloat16)[0] if base == "trained" else fd.convert_to_fp8(mlp().bfloat16())
    layer, x = model[0].requires_grad_(False), batch(0).bfloat16()
    weight, deltas = layer.weight, [noise(seed, torch.empty(32, 32), 0.003) for seed in range(3)]
    if base == "merged":
        layer(x), weight.add_(deltas[2])
    output, values, had_edit = layer(x), weight.fp8.read(torch.float32), weight.fp8.edit is not None
    for _ in range(20):
        weight.add_(deltas[0]).add_(deltas[1]), layer(x)
        weight.sub_(deltas[1].bfloat16()).sub_(deltas[0].bfloat16())
    assert torch.equal(weight.fp8.read(torch.float32), values) and torch.equal(layer(x), output)
    assert (weight.fp8.edit is not None) == had_edit


def test_a_slow_pull_towards_other_weights_is_not_taken_for_an_undone_edit():
    model, optimizer, weight = trained()
    weight.data[0, 0] = 16.0
    step_in_place(model, optimizer)
    expected = master_of(optimizer, weight)
    target = expected + noise(0, weight) * (expected != 16)
    for _ in range(5):
        for tensor in (weight.data, expected):
            tensor.mul_(1 - 1e-5).add_(target, alpha=1e-5)
        step_in_place(model, optimizer)
    assert_same_bits(master_of(optimizer, weight), expected)


def test_assigning_a_multiple_scales_the_master():
    model, optimizer, weight = trained()
    expected = master_of(optimizer, weight) * 0.98**10
    for _ in range(10):
        weight.data = weight.data * 0.98
        step_in_place(model, optimizer)
    torch.testing.assert_close(master_of(optimizer, weight), expected)


def test_an_infinity_can_be_taken_out_again():
    model, optimizer, weight = trained()
    expected = master_of(optimizer, weight)
    weight.data[0, 0] = torch.inf
    assert model(batch(0)).isnan().any()
    weight.data[0, 0] = expected[0, 0] = 0.125
    assert_same_bits(master_of(optimizer, weight), expected)


@pytest.mark.parametrize("way", ["load", "copy_", "deepcopy after an edit"])
def test_a_frozen_reference_that_is_synchronized_multiplies_like_its_policy(way):
    model, optimizer, weight = trained()
    reference = copy.deepcopy(model).requires_grad_(False)
    train(model, optimizer, 2)
    if way == "load":
        reference.load_state_dict(model.state_dict())
    elif way == "copy_":
        torch._foreach_copy_(list(reference.parameters()), [param.data for param in model.parameters()])
    else:
        weight.data.mul_(0.9)
        reference = copy.deepcopy(model).requires_grad_(False)
    assert_same_bits(reference(batch(0)), model(batch(0)))


def test_an_average_resumes_from_its_state_dict_unrounded():
    state = mlp(seed=1).state_dict()
    average = swa_utils.AveragedModel(fd.convert_to_fp8(mlp()))
    average.module.load_state_dict(state)
    average(batch(0))
    assert_same_snapshots(average.module.state_dict(), state)


def resume_after_an_edit(folder):
    model, optimizer, weight = trained()
    weight.data.mul_(0.97)
    fd.save_checkpoint(folder, model, optimizer)
    other, its_optimizer = build(seed=1)
    fd.load_checkpoint(folder, other, its_optimizer)
    for pair in ((model, optimizer), (other, its_optimizer)):
        train(*pair, 2)
    assert_same_snapshots(snapshot(other, its_optimizer), snapshot(model, optimizer))


def test_a_run_that_is_saved_after_an_edit_resumes_bit_for_bit(ranks, tmp_path):
    ranks.run(2, resume_after_an_edit, folder=tmp_path / "saved")


def test_a_load_holds_no_dense_copy_of_a_weight_in_training():
    model, _optimizer, weight = trained()
    model.load_state_dict(mlp(seed=1).state_dict())
    assert weight.fp8.edit.values is None
    assert_same_bits(weight, rounded_to_fp8(mlp(seed=1)[0].weight.detach(), E4M3).float())


def edits_around_replays(device, capture):
    results = []
    for captured in (False, True):
        layer = fd.convert_to_fp8(mlp()[0].to(device))
        optimizer = fd.DistributedAdam(layer.parameters(), lr=0.01, kernels="torch")
        x = batch(0).to(device)

        def iteration(layer=layer, optimizer=optimizer, x=x):
            layer(x).square().mean().backward()
            optimizer.step()
            layer.weight.data.clamp_(-0.15, 0.15)
            optimizer.zero_grad()

        devices.warm_up(iteration, device) if device.type == "cuda" else iteration()
        run = capture(iteration, device)[0] if captured else iteration
        for step in range(3):
            _state = layer.state_dict()  # a replay changes the weight, which is no write to this
            run()
            layer.weight.data.mul_(0.9)
            if step == 1:
                layer.weight.data = noise(0, layer.weight, 0.1).to(device)
        results.append(master_of(optimizer, layer.weight))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_edits_inside_and_between_replays_of_a_recorded_step(monkeypatch):
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    edits_around_replays(torch.device("cpu"), capture)


@pytest.mark.gpu
def test_edits_inside_and_between_replays_of_a_cuda_graph():
    edits_around_replays(torch.device("cuda", 0), devices.capture)
