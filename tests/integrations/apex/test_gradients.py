"""Norms, clipping, loss scaling and views of the gradients, before the step."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

import fp8_distopt as fd
from fp8_distopt.integrations.apex import DistributedFusedAdam
from tests import oracle
from tests.integrations.apex.twins import Twins, build
from tests.models import loss_of, mlp
from tests.optim.test_errors import one_weight

pytestmark = pytest.mark.filterwarnings("ignore:The buckets")


def norm_of(masters):
    return torch.cat([master.grad.flatten() for master in masters]).norm()


def measure_between_backwards(shard_size, **options):
    groups = {}
    if (size := dist.get_world_size()) > shard_size:
        rows = torch.arange(size).view(-1, shard_size)
        for name, parts in (("distributed", rows), ("redundant", rows.t())):
            groups[f"{name}_process_group"] = dist.new_subgroups_by_enumeration(parts.tolist())[0]
    twins = Twins(**groups, **options)
    optimizer, close = twins.optimizer, torch.testing.assert_close
    for step in range(3):
        twins.backward(optimizer.no_sync)
        close(optimizer.grad_norm(), norm_of(twins.masters))
        if step == 1:
            twins.model.zero_grad()
            twins.reference.zero_grad()
        twins.backward()
        optimizer.grad_sync()
        twins.backward(optimizer.no_sync)
        close(optimizer.grad_norm(twins.params[1:3]), norm_of(twins.masters[1:3]))
        close(optimizer.grad_norm(force=True), norm_of(twins.masters))
        close(optimizer.clip_grad_norm(0.1), clip_grad_norm_(twins.masters, 0.1))
        close(optimizer.grad_norm(force=True), norm_of(twins.masters))
        optimizer.step()
        if dist.get_rank() == 0:  # cached, so one rank may ask alone
            close(optimizer.grad_norm(), norm_of(twins.masters))
        close(optimizer.grad_norm(twins.params[0]), norm_of(twins.masters[:1]))
        twins.step_reference()
    twins.compare()
    for group in groups.values():
        dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"shard_size": 2}),
        (2, {"shard_size": 2, "shard_grads": True}),
        (2, {"shard_size": 2, "average_grad_sync": False}),
        (2, {"shard_size": 1}),
        (4, {"shard_size": 2}),
    ],
)
def test_norms_can_be_taken_at_any_time(ranks, size, options):
    ranks.run(size, measure_between_backwards, **options)


class DelegatingScaler(torch.amp.GradScaler):
    """Delegates the unscaling to the optimizer, as NeMo's does."""

    def _unscale_grads_(self, optimizer, *args):
        return optimizer.unscale_grads(*args)


def scale_the_loss(way):
    twins = Twins()
    optimizer = twins.optimizer
    scaler = (DelegatingScaler if way == "delegated" else torch.amp.GradScaler)("cpu", init_scale=1000.0)
    for step in range(4):
        optimizer.zero_grad()
        spoil = math.inf if (step, dist.get_rank()) == (1, 1) else 1
        twins.backward(scale=lambda loss, spoil=spoil: scaler.scale(loss * spoil))
        if way == "unscale_grads":
            optimizer.unscale_grads(grad_scaler=scaler)
        elif way != "step":
            scaler.unscale_(optimizer)
        if way != "step":
            norm, expected = optimizer.clip_grad_norm(0.1), clip_grad_norm_(twins.masters, 0.1)
            assert not norm.isfinite() if step == 1 else torch.isclose(norm, expected)
        scaler.step(optimizer)
        scaler.update()
        if step == 1:
            twins.reference.zero_grad()
        twins.step_reference()
    assert (scaler.get_scale(), optimizer.skipped_steps) == (500, 1)
    twins.compare()


@pytest.mark.parametrize("way", ["step", "unscale_", "unscale_grads", "delegated"])
def test_a_grad_scaler_sees_an_overflow_on_any_rank(ranks, way):
    ranks.run(2, scale_the_loss, way=way)


def add_to_a_view():
    twins = Twins(contiguous_grad_buffer=True)
    optimizer = twins.optimizer
    view = optimizer.grad_buffer_view(twins.params[0])
    for step in range(3):
        optimizer.zero_grad()
        twins.backward(*[optimizer.no_sync] * (step == 1))
        view += 0.01 * (oracle.rank() + 1)
        twins.backward()
        twins.masters[0].grad += 0.015
        optimizer.step()
        twins.step_reference()
    twins.compare()
    with pytest.raises(fd.UsageError, match="zero_grad"):
        twins.backward()


def test_what_is_added_to_a_grad_buffer_view_counts(ranks):
    ranks.run(2, add_to_a_view)


def ask_on_one_rank():
    model = mlp()
    optimizer = build(model)
    loss_of(model, 0).backward()
    with pytest.raises(fd.RankMismatchError, match="grad_norm"):
        optimizer.grad_norm() if oracle.rank() else optimizer.step()


def test_a_norm_that_only_some_ranks_ask_for_is_an_error(ranks):
    ranks.run(2, ask_on_one_rank)


def test_misuse_raises_a_clear_error():
    model = mlp(depth=1)
    optimizer, first = build(model), next(model.parameters())
    loss_of(model, 0).backward()
    with pytest.raises(fd.UsageError, match="contiguous_grad_buffer"):
        optimizer.grad_buffer_view(first)
    with pytest.raises(fd.UsageError, match="not managed"):
        optimizer.grad_norm([torch.ones(1)])
    with pytest.raises(fd.ConfigError, match="norm_type"):
        optimizer.grad_norm(norm_type=math.inf)
    with pytest.raises(fd.ConfigError, match="max_norm"):
        optimizer.clip_grad_norm(0)
    with pytest.raises(fd.UsageError, match="sharded"):
        optimizer.state[first]
    norm = optimizer.clip_grad_norm(1e-3)
    with pytest.raises(fd.UsageError, match="clipped"):
        loss_of(model, 0).backward()
    model.zero_grad()
    loss_of(model, 0).backward()
    assert optimizer.grad_norm() == norm

    optimizer = build(model, contiguous_grad_buffer=True)
    optimizer.grad_buffer_view(first)
    with pytest.raises(fd.UsageError, match="moves the buffers"):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})


def test_a_clip_takes_the_last_norm_as_in_apex_and_ends_with_its_gradients():
    model = torch.nn.ParameterList([torch.zeros(4), torch.zeros(9)])
    optimizer = DistributedFusedAdam(model.parameters(), kernels="torch")
    sum(param.sum() for param in model).backward()
    assert optimizer.grad_norm([model[0]]) == optimizer.clip_grad_norm(1e-3) == 2
    model.zero_grad()
    model[0].grad = torch.ones(4)
    optimizer.step()
    optimizer.load_state_dict(optimizer.full_state_dict())
    torch.testing.assert_close(optimizer.full_state(model[0])["exp_avg"], torch.full((4,), 0.1))


def test_a_clip_after_the_step_does_not_reach_the_next_one():
    model, optimizer = one_weight(DistributedFusedAdam)
    for _ in range(2):
        model[0].grad = torch.ones(4)
        optimizer.step()
        assert optimizer.clip_grad_norm(0.01) == 2
    assert model[0][0].item() == pytest.approx(-2e-3, rel=0.01)


@pytest.mark.parametrize(("gradient", "max_norm"), [(math.inf, None), (5.0, 1.0)])
def test_the_norm_after_a_step_leaves_the_steps_own_clip_out(gradient, max_norm):
    model, optimizer = one_weight(DistributedFusedAdam)
    optimizer.max_grad_norm = max_norm
    (gradient * model[0].sum()).backward()
    optimizer.step()
    assert optimizer.grad_norm() == 2 * gradient
