"""`Join([optimizer])` against `Join([ddp])` with AdamW."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import fp8_distopt as fd
from tests.models import build, loss_of, mlp, train
from tests.optim.grads.twins import assert_close, twins
from tests.oracle import rank, rank_count


def with_statistics(seed=0):
    return nn.Sequential(nn.BatchNorm1d(32), *mlp(depth=1, seed=seed))


def plain(side, step):
    side.backward(step)


def clip(side, step):
    side.backward(step)
    clip_grad_norm_(side.params, 0.1)


def edit(side, step):
    side.backward(step)
    clip_grad_norm_(side.params[1:], 0.02, math.inf)
    clip_grad_value_(side.params[:3], 0.003)
    side.params[2].grad[4:] = 0
    side.params[3].grad = side.params[3].grad * 2
    side.params[4].grad = None


def discard_a_backward(side, step):
    clip(side, step + 100)
    side.model.zero_grad()
    clip(side, step)


def run_uneven(script, batches, accumulate=1, options=None, device="cpu", **keywords):
    """The ranks that run out last must agree with DDP, and all must end with their weights and state."""
    sides = twins(lambda: with_statistics().to(device), **options or {})
    for side in sides:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(side.optimizer, 0.5)
        with Join([side.optimizer if side is sides[0] else side.run], **keywords):
            for step in range(batches[rank()]):
                if (step + 1) % accumulate:
                    with side.no_sync():
                        side.backward(step)
                    continue
                script(side, step)
                side.optimizer.step()
                side.optimizer.zero_grad()
                scheduler.step()
    ours, theirs = sides
    wanted = [[theirs.model.state_dict(), theirs.optimizer.state_dict()]]
    dist.broadcast_object_list(wanted, src=batches.index(max(batches)))
    weights, adamw = wanted[0]
    assert_close(
        [p.detach() for p in ours.params], [weights[n].to(device) for n, _ in ours.model.named_parameters()]
    )
    statistics = [None] * rank_count()
    dist.all_gather_object(statistics, [buffer.cpu() for buffer in ours.model.buffers()])
    assert_close(statistics[0], statistics[-1], tolerance=0)
    if batches[0] in (0, max(batches)) and rank_count() == 2:  # otherwise DDP starts from another rank's
        assert_close(statistics[0], [weights[name].cpu() for name, _ in ours.model.named_buffers()])
    assert ours.optimizer.param_groups[0]["lr"] == adamw["param_groups"][0]["lr"]
    for index, state in adamw["state"].items():
        assert_close(ours.optimizer.full_state(ours.params[index])["exp_avg"], state["exp_avg"].to(device))
    train(ours.model, ours.optimizer, 1)
    ours.optimizer.check_replicas()


def follow_ddp(**options):
    ascending = list(range(1, 2 * rank_count(), 2))
    run_uneven(plain, [0, *ascending[1:]], options=options | {"check_replicas_every": 2})
    run_uneven(clip, ascending[::-1], options=options, divide_by_initial_world_size=False)
    for script in (clip, edit, discard_a_backward):
        run_uneven(script, ascending, options=options)
    if not options.get("shard_grads"):
        run_uneven(clip, [*[3] * (rank_count() - 1), 6], accumulate=2, options=options)


@pytest.mark.filterwarnings("ignore:The pool")
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (2, {"shard_grads": True, "transport": "native"}),
        pytest.param(2, {"shard_size": 1}, marks=pytest.mark.slow),
        pytest.param(3, {}, marks=pytest.mark.slow),
        pytest.param(4, {"shard_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_runs_out_counts_as_zero(ranks, size, options):
    ranks.run(size, follow_ddp, **options)


def follow_ddp_over_nccl():
    run_uneven(clip, [3, 1], options={"kernels": "auto"}, device="cuda")


@pytest.mark.gpu
def test_join_and_buffers_over_nccl(ranks):
    ranks.run(2, follow_ddp_over_nccl, backend="nccl")


def zeros_or_join(scaled):
    """Two optimizers of FP8 weights. Running out must equal a loss of zero, to the bit."""
    results = []
    for joins in (True, False):
        model = fd.convert_to_fp8(mlp())
        params = list(model.parameters())
        parts = [params] if scaled else [params[:3], params[3:]]
        optimizers = [fd.DistributedAdam(part, max_grad_norm=0.1, kernels="torch") for part in parts]
        scaler = torch.amp.GradScaler("cpu", init_scale=8, backoff_factor=0.5, enabled=scaled)
        context = Join(optimizers, enable=joins)
        for epoch in range(1 if scaled else 2):
            with context:
                for step in range(1 if joins and rank() == epoch else 4):
                    weight = 0 if step and rank() == epoch else math.inf if step == 2 else 1
                    scaler.scale(loss_of(model, step) * weight).backward()
                    for optimizer in optimizers:
                        scaler.step(optimizer)
                        optimizer.zero_grad()
                    scaler.update()
        assert optimizers[0].skipped_steps == epoch + 1
        results.append(
            [o.full_state(p)["exp_avg"] for o, ps in zip(optimizers, parts, strict=True) for p in ps]
        )
    assert_close(*results, tolerance=0)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_kept_join_serves_several_epochs_and_optimizers_and_a_grad_scaler(ranks, scaled):
    ranks.run(2, zeros_or_join, scaled=scaled)


def stop_early():
    model, optimizer = build()
    with pytest.raises(RuntimeError, match="exhausted"), Join([optimizer], throw_on_early_termination=True):
        train(model, optimizer, 2 + rank())
    assert all(param.grad is None for param in model.parameters())
    train(model, optimizer, 1)
    assert optimizer.full_state(model[0].weight)["step"] == 3

    with pytest.raises(fd.RankMismatchError, match=r"run out of inputs.*full_state"), Join([optimizer]):
        for _ in range(1 + rank()):
            optimizer.full_state(model[0].weight)
    other = nn.parallel.DistributedDataParallel(mlp())
    for joinables in ([other, optimizer], [optimizer, other]):
        with pytest.raises(fd.ConfigError, match="another kind of joinable, here DistributedDataParallel"):
            Join(joinables)
        Join(joinables, enable=False)


def test_early_termination_and_unsupported_calls_raise_on_every_rank(ranks):
    ranks.run(2, stop_early)
