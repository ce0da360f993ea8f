"""Chunk optimizers in a chain, driven as a framework drives them, against AdamW."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.buffers.attributes import BucketGroup, ParamAttributes
from fp8_distopt.optim.chain import ChainedOptimizer
from fp8_distopt.optim.chunk import ModelChunkOptimizer, ModelChunkParam
from fp8_distopt.optim.engine import clip_factor
from fp8_distopt.optim.options import Options
from fp8_distopt.optim.rules.adamw import AdamW
from fp8_distopt.precision import resolve_precision
from tests import oracle
from tests.models import TINY_BUCKETS
from tests.optim.weights.test_overlap import LazyTransport

SETTINGS = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}


def build(model, attributes, group=None, precision="full", shard_grads=False, transport="auto"):
    params = [
        ModelChunkParam(param, 0, resolve_precision(precision), attributes.get(name, ParamAttributes()))
        for name, param in model.named_parameters()
    ]
    options = Options(
        TINY_BUCKETS,
        shard_grads,
        kernels="torch",
        transport=transport,
        prefetch_one_bucket=True,
        grad_factor=1 / dist.get_world_size(group),
    )
    groups = [dict(SETTINGS)]
    chunk = ModelChunkOptimizer(params, groups, AdamW(), model, group, options)
    return chunk.engine, ChainedOptimizer([chunk], groups, [dist.group.WORLD], torch.device("cpu"))


def step(chain, max_norm=None):
    chain.finish_grad_sync()
    norm = chain.grad_norm()
    if max_norm is not None:
        chain.scale_grads(clip_factor(norm, max_norm))
    assert chain.update()
    chain.start_param_sync()
    return norm


def follow_adamw(shard_grads):
    model = nn.Sequential(*(nn.Linear(24, 24) for _ in range(3)))
    judge = oracle.Oracle(model, max_grad_norm=0.1, **SETTINGS)
    attributes = {
        "0.weight": ParamAttributes(fused_wgrad=True),
        "2.weight": ParamAttributes(BucketGroup(deferred=True), fused_wgrad=True),
    }
    engine, chain = build(model, attributes, shard_grads=shard_grads, transport=LazyTransport())
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        for is_last in (False, True):
            engine.prepare_main_grads()
            engine.set_requires_grad_sync(is_last)
            loss = model(torch.randn(4, 24)).square().sum()
            judge.observe(loss / 4)
            for name in attributes if is_last else ():
                judge.local[name] = judge.local[name] + 1 / 4
            if is_last:
                model[0].weight.main_grad.add_(1)
            loss.backward()
        engine.start_grad_sync()
        model[2].weight.main_grad.add_(1)  # as a deferred gradient does
        engine.scale_grads(torch.tensor(1 / 4))
        norm = step(chain, 0.1)
        judge.step()
    chain.grad_norm = norm
    judge.check(chain)


@pytest.mark.parametrize("shard_grads", [False, True])
def test_fused_deferred_and_scaled_gradients_follow_adamw(ranks, shard_grads):
    ranks.run(3, follow_adamw, shard_grads=shard_grads)


def add_after_the_reduction_started():
    model = nn.Linear(4, 4)
    engine, _chain = build(model, {"weight": ParamAttributes(fused_wgrad=True)})
    engine.prepare_main_grads()
    first, second = (model(torch.ones(4)).sum() for _ in range(2))
    first.backward()
    with pytest.raises(
        fd.UsageError, match=r"'weight' was added to main_grad before that was zeroed, or after"
    ):
        second.backward()
    engine.finish_grad_sync()


def test_a_fused_gradient_that_misses_its_bucket_is_an_error(ranks):
    ranks.run(2, add_after_the_reduction_started)


def drop_on_one_rank_first():
    model = fd.convert_to_fp8(nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))))
    engine, chain = build(model, {})
    model(torch.randn(4, 32)).sum().backward()
    step(chain)
    for rank in range(2):
        if rank == dist.get_rank():
            del chain
            with pytest.raises(fd.UsageError, match="it was dropped"):
                engine.memory_report()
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
    _, chain = build(
        model, {str(2 * rank): ParamAttributes(tied_across_stages=tied, in_norm=rank == 0)}, alone, "compact"
    )
    for _ in range(3):
        shared.square().sum().backward()
        expected = 2 * shared.detach().norm()
        norm = step(chain, 1.0)
        assert not tied or norm.item() == pytest.approx(expected.item(), rel=1e-2)
    dist.destroy_process_group(alone)
    return chain.full_state(shared)["master"].tolist()


@pytest.mark.parametrize("tied", [True, False])
def test_copies_among_different_parameters_round_alike_only_if_tied(ranks, tied):
    first, second = ranks.run(2, step_copies, tied=tied)
    assert (first == second) == tied
