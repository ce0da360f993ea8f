"""NeMo's class, called in the order in which NeMo 1.x calls it."""

import math
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

import fp8_distopt as fd
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.integrations.apex import DistributedFusedAdam
from fp8_distopt.integrations.nemo import MegatronDistributedFusedAdam
from tests import oracle
from tests.integrations.apex.twins import EXACT, HYPER, Twins, build, groups_of
from tests.models import loss_of, mlp
from tests.scripts import output_on_ranks
from tests.tiers import slow

NEMO = {"kind": MegatronDistributedFusedAdam, "contiguous_grad_buffer": True}


def flag_norm_params(greedy):
    def mark(model):
        for param in model[-2].parameters():
            param._disable_overlap_grad_sync, param._disable_greedy_grad_copy = True, not greedy

    return mark


def drive(greedy, **options):
    twins = Twins(prepare=flag_norm_params(greedy), dtype="fp32", grad_sync_dtype=32, **NEMO, **options)
    optimizer, model = twins.optimizer, twins.model
    assert isinstance(optimizer, DistributedFusedAdam)
    for layer in (model[2], model[0]):
        optimizer.init_params_bucket(layer.parameters())
    optimizer.init_params(reversed(twins.params))
    optimizer.init_param_buffer()
    for _ in range(3):
        optimizer.zero_grad()
        optimizer._try_start_bucket_param_sync(model.parameters())
        twins.backward(lambda: optimizer.no_sync(greedy_grad_copy=greedy))
        twins.backward()
        optimizer.try_grad_sync(optimizer.parameters())
        for param, master in zip(twins.params[4:6], twins.masters[4:6], strict=True):
            (param.main_grad if greedy else param.grad.data).mul_(3)  # where NeMo sums over other ranks
            master.grad *= 3
        optimizer._finish_bucket_grad_sync()
        norm = optimizer.clip_grad_norm(0.1, optimizer.parameters(with_fp32_optim_params=True))
        torch.testing.assert_close(norm, clip_grad_norm_(twins.masters, 0.1))
        optimizer.step()
        twins.step_reference()
    optimizer._finish_bucket_param_sync()
    twins.compare()
    return optimizer.distributed_size


def drive_on_nodes_of_one(**options):
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"):
        return drive(**options)


@pytest.mark.parametrize(
    ("options", "shards"),
    [
        ({"greedy": True, "with_model": True, "overlap_param_sync": True, "lock_timeout": 5}, 2),
        ({"greedy": False}, 2),
        ({"greedy": False, "disable_distributed_parameters": True}, 1),
        ({"greedy": True, "distribute_within_nodes": True}, 1),
    ],
)
def test_flagged_gradients_stay_unsharded_until_the_norm(ranks, options, shards):
    assert ranks.run(2, drive_on_nodes_of_one, **options) == [shards] * 2


def reduce_chunk_by_chunk():
    twins = Twins(bucket_cap_mb=1, prepare=flag_norm_params(True), **NEMO)
    optimizer, chunks = twins.optimizer, [twins.params[2:], twins.params[:2]]
    for chunk in chunks:
        optimizer.init_params_bucket(chunk)
    optimizer.zero_grad()
    twins.backward(optimizer.no_sync)
    spy = mock.patch.object(
        SendTransport, "reduce_scatter", autospec=True, side_effect=SendTransport.reduce_scatter
    )
    with spy as sent:
        optimizer.try_grad_sync(chunks[0])
        assert sent.call_count == 1
        twins.params[0].main_grad += 0.01  # as a fused layer of the other chunk would
        twins.masters[0].grad += 0.01
        optimizer.try_grad_sync(chunks[1])
        assert sent.call_count == 2
        optimizer.step()
        assert sent.call_count == 3
    twins.step_reference()
    twins.compare()


def test_try_grad_sync_reduces_only_complete_buckets_and_each_once(ranks):
    ranks.run(2, reduce_chunk_by_chunk)


def split_the_model():
    """Each rank is a stage of its own."""
    rank = dist.get_rank()
    alone = [dist.new_group([member]) for member in range(2)][rank]
    model, twin = (mlp(depth=rank + 1, seed=rank) for _ in range(2))
    optimizer = build(model, process_group=alone, **NEMO)
    reference = torch.optim.AdamW(groups_of(twin.parameters()), **HYPER)
    for step in range(3):
        optimizer.zero_grad()
        reference.zero_grad()
        (loss_of(model, step) * (math.nan if (step, rank) == (1, 1) else 1)).backward()
        if step == 1:
            optimizer.step()
            continue
        loss_of(twin, step).backward()
        squares = sum(param.grad.square().sum() for param in list(twin.parameters())[rank:])
        dist.all_reduce(squares)
        torch.testing.assert_close(
            optimizer.clip_grad_norm(0.1, list(model.parameters())[rank:]), squares.sqrt()
        )
        torch.nn.utils.clip_grads_with_norm_(twin.parameters(), 0.1, squares.sqrt())
        optimizer.step()
        reference.step()
        torch.testing.assert_close(optimizer.grad_norm(), torch.tensor(0.1))
    assert optimizer.skipped_steps == 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **EXACT)
    dist.destroy_process_group(alone)


def test_the_norm_and_a_skipped_step_span_the_job(ranks):
    ranks.run(2, split_the_model)


@pytest.mark.filterwarnings("ignore:The buckets")
def test_parameter_attributes_choose_the_formats():
    model = mlp(depth=1).bfloat16()
    model[0].weight._with_fp32_optimizer = True
    flag_norm_params(True)(model)
    optimizer = build(model, dtype="bf16", **NEMO)
    optimizer.zero_grad()
    loss_of(model, 0).backward()
    optimizer.step()
    assert [param.main_grad.itemsize for param in model.parameters()] == [4, 2, 4, 4, 2, 2]
    moments = [optimizer.full_state(param)["exp_avg"] for param in model.parameters()]
    assert [torch.equal(m, m.bfloat16().float()) for m in moments] == [True, True, False, False, True, True]

    model[0].bias._disable_overlap_grad_sync = True
    with pytest.raises(fd.UsageError, match="before the first zero_grad"):
        optimizer.zero_grad()
    with pytest.raises(fd.ConfigError, match="names no dtype"):
        build(model, dtype="fp12", **NEMO)
    model[0].weight.allreduce = False
    with pytest.raises(fd.ConfigError, match="expert"):
        build(model, **NEMO)


def train_gpt(layout, folder):
    """Train with megatron-core's own model, schedules and checkpoints."""
    from megatron.core import parallel_state

    from tests.integrations.apex.gpt import NemoJob
    from tests.integrations.megatron import jobs

    with jobs.parallel(**layout):
        job, reference = NemoJob(MegatronDistributedFusedAdam), NemoJob(None)
        assert job.optimizer.process_group is parallel_state.get_data_parallel_group(True)
        for _ in range(3):
            torch.testing.assert_close(job.step(), reference.step(), **EXACT)
        for ours, theirs in zip(job.model.parameters(), reference.model.parameters(), strict=True):
            torch.testing.assert_close(ours, theirs, **EXACT)
        keys = job.save(folder)
        assert "optimizer.state.fp32_param.decoder.layers.mlp.linear_fc1.weight" in keys
        resumed = NemoJob(MegatronDistributedFusedAdam, seed=9)
        resumed.load(folder)
        for _ in range(2):
            oracle.assert_same_bits(resumed.step(), job.step())


@pytest.mark.integration
@pytest.mark.parametrize(
    ("size", "layout"), [(2, {}), *slow((4, {"pp": 2, "vp": 2}))], ids=["data", "interleaved"]
)
def test_a_megatron_gpt_follows_adamw_and_resumes(ranks, tmp_path, size, layout):
    ranks.run(size, train_gpt, layout=layout, folder=str(tmp_path))


@pytest.mark.integration
@pytest.mark.parametrize("name", ["with_apex.py", "with_nemo.py"])
def test_the_example_learns(monkeypatch, name):
    script = Path(__file__).parents[3] / "examples" / name
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    output = output_on_ranks(2, script)
    losses = [float(line.split()[3]) for line in output.splitlines()]
    assert losses[-1] < losses[0] / 3


def drop_on_one_rank_first():
    model = mlp()
    options = {"overlap_param_sync": True, "model": model, "bucket_cap_mb": 0.001, "kernels": "torch"}
    optimizer = MegatronDistributedFusedAdam(model.parameters(), **options)
    loss_of(model, 0).backward()
    optimizer.step()
    for rank in range(2):
        if rank == dist.get_rank():
            del optimizer
        dist.barrier()
    return [param.tolist() for param in model.parameters()]


def test_dropping_it_with_gathers_queued_neither_hangs_nor_leaves_stale_weights(ranks):
    first, second = ranks.run(2, drop_on_one_rank_first)
    assert first == second


def save_as_with_megatron_core_0_5():
    """NeMo 1.23's release has no optimizer, no `is_initialized`, and another spelling of one class."""
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing import mapping

    for name in [name for name in sys.modules if name.startswith("fp8_distopt.integrations.megatron.")]:
        del sys.modules[name]
    sys.modules["megatron.core.optimizer"] = sys.modules["megatron.core.distributed"] = None
    mapping.LocalNonpersitentObject = local = vars(mapping).pop("LocalNonpersistentObject")
    del parallel_state.is_initialized

    layer = torch.nn.Linear(4, 4, bias=False)
    optimizer = MegatronDistributedFusedAdam(layer.parameters(), kernels="torch")
    state = optimizer.sharded_state_dict(
        {"w": dist_checkpointing.ShardedTensor.from_rank_offsets("w", layer.weight)}
    )
    assert isinstance(state["param_groups"][0]["params"], local)
    assert state["state"][0]["param"].key == "optimizer.state.fp32_param.w"
    assert torch.equal(state["state"][0]["param"].data, layer.weight)


@pytest.mark.integration
def test_a_sharded_state_dict_needs_nothing_of_later_megatron_releases(forks):
    forks.run(1, save_as_with_megatron_core_0_5)
