"""Skipped steps, overlap, buckets, and calls in the wrong order."""

import math
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from tests import oracle
from tests.integrations.megatron.layouts import EXPERTS
from tests.tiers import slow

pytestmark = pytest.mark.integration

FUSED = {"gradient_accumulation_fusion": True}
NO_OVERLAP = {"overlap_grad_reduce": False, "overlap_param_gather": False}


def snapshot(job):
    return {
        f"{name}/{key}": value.clone()
        for name, param in job.named_parameters()
        for key, value in (job.optimizer.full_state(param) | {"weight": param.detach()}).items()
    }


def inject_non_finite_on_each_rank(**options):
    from tests.integrations.megatron import jobs

    with jobs.parallel(tp=2, pp=2):
        job, clean = (jobs.Job("ours", fp8={"recipe": "delayed"}, **options) for _ in range(2))
        job.train(1)
        before = snapshot(job)
        # The second tensor-parallel rank's copy of it is not counted in the norm.
        norm = job.chunks[0].module.module.decoder.layers[0].pre_mlp_layernorm.weight
        for culprit, poison in enumerate([math.nan, math.inf, -math.inf, math.nan]):
            factor = poison if dist.get_rank() == culprit else 1
            job.steps = 7  # other data, whose amaxes must not be kept
            with norm.register_hook(lambda grad, factor=factor: grad * factor):
                _, stepped, grad_norm, _ = job.step()
            assert not stepped and not math.isfinite(grad_norm)
        assert job.optimizer.skipped_steps == 4
        oracle.assert_same_snapshots(snapshot(job), before)
        job.steps = 1
        assert job.train(2) == clean.train(3)[1:]

        job.ddp_config.check_for_nan_in_grad = True
        with (
            norm.register_hook(lambda grad: grad * (math.nan if dist.get_rank() == 3 else 1)),
            pytest.raises(fd.UsageError, match="check_for_nan_in_grad"),
        ):
            job.step()


@pytest.mark.slow
def test_non_finite_gradient_on_one_rank_skips_the_step_on_all(ranks):
    ranks.run(4, inject_non_finite_on_each_rank, precision="compact")


def trace_step():
    from fp8_distopt.comm.sends import SendTransport
    from tests.integrations.megatron import jobs

    events = []

    def noting(name, event):
        call = getattr(SendTransport, name)
        return patch.object(SendTransport, name, lambda *args: events.append(event) or call(*args))

    with jobs.parallel():
        job = jobs.Job("ours", model={"num_layers": 4}, fp8={})
        job.train(1)
        job.clear()
        job.backward()
        layers = job.chunks[0].module.module.decoder.layers
        layers[0].register_forward_pre_hook(lambda *_: events.append("forward"))
        layers[0].mlp.linear_fc2.bias.register_hook(lambda _: events.append("backward"))
        with noting("all_gather", "gather"), noting("reduce_scatter", "reduce"):
            job.optimizer.step()
            events.append("stepped")
            job.clear()
            job.backward()
        buckets = job.optimizer.optimizer.chunks[0].engine._components.buffer.buckets
        return events, [[entry.name for entry, _ in bucket.members.values()] for bucket in buckets]


def test_gathers_run_one_ahead_and_reductions_launch_in_the_last_backward(ranks):
    events, buckets = ranks.run(2, trace_step)[0]
    assert events.count("gather") == events.count("reduce") == len(buckets) > 10
    assert events[: events.index("stepped")] == ["gather"]
    embedding_buckets = sum(any(".embedding." in name for name in names) for names in buckets)
    assert events[: events.index("forward")].count("gather") == embedding_buckets + 1
    first, last = (at for at, event in enumerate(events) if event == "backward")
    assert first < events.index("reduce") < last
    for part in (".embedding.", ".layers.0."):
        assert all(len({part in name for name in names}) == 1 for names in buckets)


def with_and_without_overlap(parallel, **options):
    from tests.integrations.megatron import jobs

    with jobs.parallel(**parallel):
        overlapped, plain = (jobs.Job("ours", ddp=ddp, **options) for ddp in ({}, NO_OVERLAP))
        for hooks in ("disable_forward_pre_hook", "enable_forward_pre_hook", "start_param_sync"):
            for chunk in overlapped.chunks:
                getattr(chunk, hooks)()
            assert overlapped.step() == plain.step()
            with torch.no_grad():
                overlapped.backward(forward_only=True)
        oracle.assert_same_snapshots(snapshot(overlapped), snapshot(plain))


@pytest.mark.parametrize(
    ("size", "parallel"), [(2, {}), *slow((4, {"pp": 2, "vp": 2}))], ids=["data", "interleaved"]
)
def test_overlap_and_evaluation_are_bit_equal(ranks, size, parallel):
    options = {"model": FUSED, "fp8": {"recipe": "delayed"}, "precision": "compact"}
    ranks.run(size, with_and_without_overlap, parallel=parallel, **options)


def compare_amaxes():
    from megatron.core import parallel_state

    from tests.integrations.megatron import jobs

    with jobs.parallel(tp=2):
        job = jobs.Job("ours", fp8={"recipe": "delayed"})
        layer, seen = job.chunks[0].module.module.decoder.layers[0].mlp.linear_fc2, []
        factor = 16.0 ** dist.get_rank()  # so that no two ranks would choose one scale
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0] * factor,))
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().abs().max().float()))
        job.train(1)
        amax = torch.stack(seen).max()
        dist.all_reduce(amax, dist.ReduceOp.MAX, parallel_state.get_data_parallel_group())
        assert layer.weight.delayed_scales[1] == oracle.expected_scale(amax.item(), torch.float8_e4m3fn)
        return layer.weight.delayed_scales[1].item()


def test_amaxes_are_shared_by_the_replicas_of_a_shard_and_no_others(ranks):
    scales = ranks.run(4, compare_amaxes)
    assert scales[0] == scales[2] < scales[1] == scales[3]


def freeze_experts():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig

    from tests.integrations.megatron import jobs

    with jobs.parallel(ep=2):
        config = jobs.model_config(**EXPERTS)
        (chunk,) = jobs.build_chunks(config)
        experts = [param for name, param in chunk.named_parameters() if ".experts." in name]
        for param in experts:
            param.requires_grad_(False).fill_(dist.get_rank())
        wrapped = jobs.ours.DistributedDataParallel(config, DistributedDataParallelConfig(), chunk)
        jobs.ours.get_megatron_optimizer(OptimizerConfig(lr=0.1), [wrapped], kernels="torch")
        assert experts and all((param == dist.get_rank()).all() for param in experts)


def test_frozen_experts_keep_their_own_weights(ranks):
    ranks.run(2, freeze_experts)


def misuse():
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        job, clean = (jobs.Job("ours", model=FUSED | {"calculate_per_token_loss": True}) for _ in range(2))
        job.backward()
        with pytest.raises(
            fd.UsageError, match="arrived after the gradients had been clipped, unscaled, or summed"
        ):
            job.backward()
        job.clear()
        with patch.object(job.config, "finalize_model_grads_func", None):
            job.backward()
        with pytest.raises(fd.UsageError, match="only after finalize_model_grads"):
            job.optimizer.step()
        with pytest.raises(fd.UsageError, match="force_all_reduce"):
            job.chunks[0].finish_grad_sync(force_all_reduce=True)
        with pytest.raises(fd.UsageError, match="full_state"):
            _ = job.optimizer.state
        assert job.train(2) == clean.train(2)

        job.clear()
        job.backward()
        assert not job.optimizer.prepare_grads()
        norm = job.optimizer.clip_grad_norm(0.5)
        assert job.optimizer.step_with_ready_grads() and norm == clean.step()[2]
        oracle.assert_same_snapshots(snapshot(job), snapshot(clean))

        job.optimizer.config.grad_norm_skip_threshold = 1e-3
        assert not job.step()[1]
        oracle.assert_same_snapshots(snapshot(job), snapshot(clean))


def test_calls_in_the_wrong_order_raise_and_change_nothing(ranks):
    ranks.run(2, misuse)


def retry_a_refused_step():
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        job, clean = (jobs.Job("ours", adam={"loss_scale": 1024.0}) for _ in range(2))
        for each in (job, clean):
            each.clear()
            each.backward()
        job.optimizer.param_groups.append(job.optimizer.param_groups[0] | {"params": [], "lr": -1.0})
        with pytest.raises(fd.ConfigError, match="lr=-1"):
            job.optimizer.step()
        job.optimizer.param_groups.pop()
        assert job.optimizer.step() == clean.optimizer.step()
        oracle.assert_same_snapshots(snapshot(job), snapshot(clean))


def test_a_bad_group_without_parameters_here_is_refused_and_the_step_can_be_retried(ranks):
    ranks.run(1, retry_a_refused_step)
