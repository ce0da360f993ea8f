import copy
import threading

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch import nn

import fp8_distopt as fd
from fp8_distopt.comm.xla import XlaTransport
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.data import Corpus
from fp8_distopt.pretrain.gpt.model import next_token_loss
from fp8_distopt.pretrain.gpt.trainer import build_model
from tests.oracle import assert_is_cast_of, assert_same_bits, assert_same_snapshots, snapshot
from tests.xla.replicas import (
    Small,
    assert_close_snapshots,
    build,
    compilations,
    fallbacks,
    feed,
    on_host,
    on_replicas,
    transfers_to_host,
)

LEARNING_RATES = [1e-2, 3e-3, 0.0, 1.0, 1e-3]


def loss_of(model, step, rank):
    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(10 * step + rank))
    return model(x.to(model.fp8.weight.device)).square().mean()


@pytest.mark.parametrize("count", [1, 2])
def test_masters_and_moments_follow_adamw(count):
    templates = [Small(seed) for seed in range(count)]  # all must start from the first one's

    def train(rank, device):
        model, optimizer = build(templates[rank], device, weight_decay=0.1, max_grad_norm=0.1)
        grads = []
        for step, lr in enumerate(LEARNING_RATES):
            optimizer.param_groups[0]["lr"] = lr
            grads.append(on_host(torch.autograd.grad(loss_of(model, step, rank), list(model.parameters()))))
            loss_of(model, step, rank).backward()
            optimizer.step()
            optimizer.zero_grad()
        on_cpu = copy.deepcopy(model).cpu()
        return grads, [optimizer.full_state(p) for p in model.parameters()], optimizer.grad_norm, [on_cpu]

    results = on_replicas(count, train)
    masters = [param.detach().float().clone() for param in templates[0].parameters()]
    adamw = torch.optim.AdamW(masters, weight_decay=0.1)
    for step, lr in enumerate(LEARNING_RATES):
        adamw.param_groups[0]["lr"] = lr
        for number, master in enumerate(masters):
            master.grad = sum(grads[step][number].float() for grads, *_ in results) / count
        norm = nn.utils.clip_grad_norm_(masters, 0.1)
        adamw.step()
    assert norm > 0.1
    for _, states, grad_norm, (model,) in results:
        torch.testing.assert_close(grad_norm, norm)
        for state, master, weight in zip(states, masters, model.parameters(), strict=True):
            for key, expected in {"master": master, **adamw.state[master]}.items():
                size = expected.abs().max().item()
                torch.testing.assert_close(state[key].float(), expected, rtol=0, atol=2e-5 * size)
            assert_is_cast_of(weight, state["master"])


def fed_on_the_cpu(recipe, options):
    # Staged, which like XLA sums across replicas once in a step, and not in each backward.
    model, optimizer = build(Small(), "cpu", recipe, transport="staged", **options)
    feed(model, optimizer, range(3), dist.get_rank(), backwards=2)
    return {name: tensor.clone() for name, tensor in snapshot(model, optimizer).items()}


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("delayed", {"precision": "balanced", "shard_size": 1}),
        ("blockwise", {"shard_grads": True}),
        ("mxfp8", {"precision": "compact", "shard_grads": True}),
    ],
)
def test_recipes_and_presets_give_the_cpus_state(ranks, recipe, options):
    template = Small()

    def train(rank, device):
        model, optimizer = build(template, device, recipe, **options)
        meeting.wait()
        before = fallbacks()
        feed(model, optimizer, range(3), rank, backwards=2)
        assert fallbacks() == before
        meeting.wait()
        return snapshot(model, optimizer)

    meeting = threading.Barrier(2)
    first, second = on_replicas(2, train)
    assert_same_snapshots(second, first)
    assert_close_snapshots(first, ranks.run(2, fed_on_the_cpu, recipe=recipe, options=options)[0])


@pytest.mark.parametrize("precision", ["full", "compact"])
def test_a_non_finite_gradient_on_one_replica_changes_nothing(precision):
    template = Small()

    def train(rank, device):
        model, optimizer = build(template, device, precision=precision)
        feed(model, optimizer, [0], rank)
        before = on_host(snapshot(model, optimizer))
        for culprit, value in enumerate([torch.inf, torch.nan]):
            params = list(model.parameters())
            grads = [torch.ones(param.shape, dtype=param.dtype) for param in params]
            if rank == culprit:
                grads[-1].view(-1)[0] = value
            torch.autograd.backward(params, [grad.to(device) for grad in grads])
            optimizer.step()
        return before, snapshot(model, optimizer), optimizer.skipped_steps

    for before, after, skipped in on_replicas(2, train):
        assert skipped == 2
        assert_same_snapshots(after, before)


def test_a_gpt_learns_with_no_fallback_and_no_compilation_after_warm_up():
    config = TrainConfig(layers=1, width=32, heads=2, seq_len=16, batch_size=16, fp8=False)
    template, corpus = build_model(config, torch.device("cpu")), Corpus.load(None, config.seq_len)
    batches = [corpus.training_batch(0, step, config.batch_size) for step in range(60)]
    meeting = threading.Barrier(2)

    def schedule(optimizer, step):
        if step % 3:  # neither a new value nor the lack of one may be compiled
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 80)
        optimizer.max_grad_norm = 1 + step / 100

    def train(rank, device):
        model = copy.deepcopy(template).to(device)
        model.head.weight = model.token_embedding.weight  # moving to XLA unties them
        model, optimizer = build(model, device, bucket_cap_mb=None)
        assert isinstance(model.blocks[0].qkv.weight, fd.Fp8Weight)
        losses, counts = [], []
        for step, batch in enumerate(batches):
            schedule(optimizer, step)
            loss = next_token_loss(model, batch.chunk(2)[rank].to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
            meeting.wait()
            counts.append((compilations(), fallbacks(), transfers_to_host()))
            meeting.wait()
        return losses, counts

    losses, counts_by_replica = zip(*on_replicas(2, train), strict=True)
    for counts in counts_by_replica:
        assert counts[2] == counts[-1]
        assert counts[0][1:] == counts[-1][1:]

    adamw, expected = torch.optim.AdamW(template.parameters(), lr=1e-2), []
    for step, batch in enumerate(batches):
        schedule(adamw, step)
        loss = next_token_loss(template, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(template.parameters(), adamw.max_grad_norm)
        adamw.step()
        adamw.zero_grad()
        expected.append(loss.item())
    by_ten_steps = torch.tensor(losses).mean(0).view(-1, 10).mean(1)
    assert by_ten_steps[-1] < losses[0][0] - 2
    torch.testing.assert_close(by_ten_steps, torch.tensor(expected).view(-1, 10).mean(1), rtol=0, atol=0.03)


def test_habits_of_ordinary_loops():
    """Uneven backwards, a reader on one replica alone, a load into the model, and a second optimizer."""
    template, other = Small(), Small(seed=5)

    def train(rank, device):
        model, optimizer = build(template, device, lr=torch.tensor(1e-2).to(device))
        for step in range(1 + rank):
            loss_of(model, step, rank).backward()
            if rank:
                torch_xla.sync()
        optimizer.step()
        if rank:
            assert optimizer.grad_norm.item() > 0
        optimizer.check_replicas()
        masters = on_host([optimizer.full_state(param)["master"] for param in model.parameters()])
        optimizer = fd.DistributedAdam(model.parameters(), lr=0.0)
        inherited = on_host([optimizer.full_state(param)["master"] for param in model.parameters()])
        model.load_state_dict(other.state_dict())
        feed(model, optimizer, [0], rank)
        return masters, inherited, model.state_dict()

    for masters, inherited, weights in on_replicas(2, train):
        assert not torch.equal(masters[-1], list(template.parameters())[-1])
        assert_same_bits(inherited[-1], masters[-1])
        assert_same_snapshots(weights, fd.convert_to_fp8(copy.deepcopy(other)).state_dict())


def test_xlas_own_gradient_reduction_is_refused():
    template = Small()

    def train(rank, device):
        model, optimizer = build(template, device)
        loss_of(model, 0, rank).backward()
        with pytest.raises(fd.UsageError, match="optimizer_step"):
            xm.optimizer_step(optimizer)

    on_replicas(2, train)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_linear_has_nn_linears_dtypes_and_the_cpus_values(dtype, autocast):
    template, x = nn.Linear(32, 16).to(dtype), torch.randn(2, 4, 32).to(dtype)

    def run(device, convert):
        layer, leaf = copy.deepcopy(template).to(device), x.to(device).requires_grad_()
        layer = fd.convert_to_fp8(layer) if convert else layer
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=autocast):
            y = layer(leaf)
        return [y, *torch.autograd.grad(y.sum(), [leaf, layer.weight, layer.bias])]

    ((ours, plain),) = on_replicas(1, lambda rank, device: (run(device, True), run(device, False)))
    assert [tensor.dtype for tensor in ours] == [tensor.dtype for tensor in plain]
    for actual, expected in zip(ours, run("cpu", True), strict=True):
        torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2)


def test_replicas_that_reach_a_new_collective_together_meet_in_it():
    together = threading.Barrier(2)

    def run(rank, device):
        transport, sums = XlaTransport([[0, 1]], rank), []
        for length in range(1001, 1011):
            values = torch.full((length,), rank + 1.0).to(device)
            together.wait()
            transport.all_reduce(values, "sum")
            sums.append(values)
        return torch.cat(sums)

    assert all(sums.eq(3).all() for sums in on_replicas(2, run))
