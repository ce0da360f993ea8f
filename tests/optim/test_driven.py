"""Parts that a framework drives, against AdamW."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.driven import Driven, Member
from fp8_distopt.optim.engine import Options
from fp8_distopt.optim.joint import JointAdam
from fp8_distopt.optim.marks import Marks, Section
from fp8_distopt.precision import resolve_precision
from tests import oracle
from tests.models import TINY_BUCKETS
from tests.optim.test_overlap import LazyTransport

SETTINGS = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
ONE = torch.tensor(1.0)


def drive(model, marks, group=None, precision="full", shard_grads=False, transport="auto"):
    members = [
        Member(param, 0, resolve_precision(precision), marks.get(name, Marks()))
        for name, param in model.named_parameters()
    ]
    options = Options(TINY_BUCKETS, shard_grads, None, True, True, "torch", transport, gather_one_ahead=True)
    part = Driven(members, model, group, options, 1 / dist.get_world_size(group))
    return part, JointAdam([part], [dict(SETTINGS)], [dist.group.WORLD], torch.device("cpu"))


def follow_adamw(shard_grads):
    model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(3)))
    judge = oracle.Oracle(model, max_grad_norm=0.1, **SETTINGS)
    marks = {"0.weight": Marks(fused=True), "2.weight": Marks(Section(held_back=True), fused=True)}
    part, adam = drive(model, marks, shard_grads=shard_grads, transport=LazyTransport())
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        for is_last in (False, True):
            part.open()
            part.send_during_backward(is_last)
            loss = model(torch.randn(4, 24)).square().sum()
            judge.observe(loss / 4)
            for name in marks if is_last else ():
                judge.local[name] = judge.local[name] + 1 / 4
            if is_last:
                model[0].weight.main_grad.add_(1)
            loss.backward()
        part.start_sum()
        model[2].weight.main_grad.add_(1)  # as a deferred gradient does
        part.scale(torch.tensor(1 / 4))
        norm = adam.grad_norm(ONE)
        adam.step(ONE, norm, 0.1)
        judge.step()
    part.grad_norm, part.full_state = norm, part.gather_state
    judge.check(part)


@pytest.mark.parametrize("shard_grads", [False, True])
def test_fused_deferred_and_scaled_gradients_follow_adamw(ranks, shard_grads):
    ranks.run(3, follow_adamw, shard_grads=shard_grads)


def add_after_the_bucket_left():
    model = nn.Linear(4, 4)
    part, _ = drive(model, {"weight": Marks(fused=True)})
    part.open()
    first, second = (model(torch.ones(4)).sum() for _ in range(2))
    first.backward()
    with pytest.raises(fd.UsageError, match=r"'weight' was added to main_grad while its bucket was not open"):
        second.backward()
    part.finish_sum()


def test_a_fused_gradient_that_misses_its_bucket_is_an_error(ranks):
    ranks.run(2, add_after_the_bucket_left)


def drop_on_one_rank_first():
    model = fd.convert_to_fp8(nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))))
    part, adam = drive(model, {})
    model(torch.randn(4, 32)).sum().backward()
    adam.step(ONE, adam.grad_norm(ONE), None)
    engine = part.engine
    for rank in range(2):
        if rank == dist.get_rank():
            del part, adam
            with pytest.raises(fd.UsageError, match="it was dropped"):
                engine.require_alive()
        dist.barrier()
    return [param.tolist() for param in model.parameters()]


def test_dropping_it_with_gathers_queued_neither_hangs_nor_leaves_stale_weights(ranks):
    first, second = ranks.run(2, drop_on_one_rank_first)
    assert first == second


def step_copies(tied):
    rank = dist.get_rank()
    alone, _ = dist.new_subgroups(1)
    shared = nn.Parameter(torch.randn(600))
    model = nn.ParameterList([*(torch.ones(5) for _ in range(2 * rank)), shared])
    part, adam = drive(model, {str(2 * rank): Marks(tied=tied, in_norm=rank == 0)}, alone, "compact")
    for _ in range(3):
        shared.square().sum().backward()
        expected = 2 * shared.detach().norm()
        norm = adam.grad_norm(ONE)
        assert not tied or norm.item() == pytest.approx(expected.item(), rel=1e-2)
        adam.step(ONE, norm, 1.0)
    dist.destroy_process_group(alone)
    return part.gather_state(shared)["master"].tolist()


@pytest.mark.parametrize("tied", [True, False])
def test_copies_among_different_parameters_round_alike_only_if_tied(ranks, tied):
    first, second = ranks.run(2, step_copies, tied=tied)
    assert (first == second) == tied
