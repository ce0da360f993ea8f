"""Under each of Megatron's graph runners, five replayed steps equal eager ones bit for bit.

The learning rate changes at every step, and one of the five is skipped. The `gpu` tests use real graphs.
"""

import warnings
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt.optim.weights.fp8_bucket_storage import Fp8BucketStorage
from fp8_distopt.runtime import devices
from tests.integrations.megatron import real_te
from tests.integrations.megatron.layouts import DELAYED_WGRAD, GROUPED_EXPERTS, te_layers
from tests.tiers import slow

pytestmark = pytest.mark.integration

FULL, LOCAL, TE = ({"impl": impl} for impl in ("full_iteration", "local", "transformer_engine"))
STEP = {"impl": "none", "captures_step": True}
BOTH = STEP | FULL
FP8 = {"fp8": {"recipe": "current"}}
PER_TOKEN = {"fp8": {"recipe": "delayed"}, "model": {"calculate_per_token_loss": True}, "evaluates": True}
# The number of ranks, the job, and the graphs to compare with none.
CASES = {
    "delayed scaling, per-token loss, evaluation": (2, PER_TOKEN, [FULL, LOCAL, TE, BOTH]),
    "TE layers": (2, te_layers("tensorwise"), [FULL, TE]),
    "one rank": (1, FP8, [BOTH, LOCAL | {"captures_step": True}]),
    "BF16": (2, {}, [FULL, LOCAL, TE, LOCAL | {"shard_grads": True}]),  # whose gradients stay whole
    "shard_grads": (2, {"shard_grads": True}, [FULL, TE]),
    "compact": (2, {"fp8": {"recipe": "mxfp8"}, "precision": "compact", "shard_grads": True}, [FULL, BOTH]),
    "dynamic loss scale": (
        2,
        {"model": {"params_dtype": torch.float16}, "adam": {"initial_loss_scale": 4096.0, "hysteresis": 1}},
        [FULL],
    ),
    "skip threshold": (2, FP8 | {"adam": {"clip_grad": 0.0}, "skips_above": 2.0}, [STEP]),
    "TE delayed scaling": (2, te_layers("delayed"), [BOTH, TE]),
    "TE blockwise": (2, te_layers("blockwise", hidden_size=128), [FULL, TE]),
    "TE MXFP8, BF16 gradients": (2, te_layers("mxfp8") | {"ddp": {"grad_reduce_in_fp32": False}}, [FULL, TE]),
    "TE without fusion": (2, te_layers("tensorwise", gradient_accumulation_fusion=False), [FULL, TE]),
    "TE with BF16 weights": (2, te_layers("tensorwise", fp8_param=False), [BOTH, TE]),
    "delayed weight gradients": (
        2,
        te_layers(None, **GROUPED_EXPERTS, **DELAYED_WGRAD) | {"parallel": {"ep": 2}},
        [TE | {"scope": ["attn"]}],
    ),
    "interleaved": (
        4,
        FP8 | {"parallel": {"pp": 2, "vp": 2}, "ddp": {"align_param_gather": True}},
        [FULL, TE],
    ),
    "local graphs in a pipeline": (
        2,
        FP8 | {"parallel": {"pp": 2, "vp": 2}, "model": {"deallocate_pipeline_outputs": False}},
        [LOCAL],
    ),
    "sequence parallel": (4, FP8 | {"parallel": {"tp": 2}, "model": {"sequence_parallel": True}}, [BOTH, TE]),
    "Muon": (2, FP8 | {"muon": {}, "precision": "compact"}, [BOTH]),
    "Muon, gathered shards": (2, {"muon": {"tp_mode": "duplicated"}, "parallel": {"tp": 2}}, [STEP]),
    "Muon, summed Gram matrices": (2, {"muon": {"tp_mode": "distributed"}, "parallel": {"tp": 2}}, [STEP]),
    "two instances": (
        4,
        FP8 | {"parallel": {"instances": 2}, "ddp": {"num_distributed_optimizer_instances": 2}},
        [FULL, LOCAL],
    ),
}
NAMES = list(CASES)
# The oldest megatron-core reads the count of tokens on the host, which a real capture refuses.
GPU_CASES = {"delayed scaling": (2, PER_TOKEN | {"model": {}}, [FULL, LOCAL, STEP, BOTH])}
GPU_CASES |= {
    name: CASES[name] for name in NAMES if name in ("one rank", "BF16", "compact") or "Muon" in name
}
TE_GPU_CASES = {
    "tensorwise": CASES["TE layers"],
    "delayed": CASES["TE delayed scaling"],
    "blockwise": CASES["TE blockwise"],
    "local layers": (2, FP8, [TE]),
}


def history(**options):
    from tests.integrations.megatron import graphed_jobs

    return graphed_jobs.history(**options)


def compare(run, size, job, kinds):
    eager = run(size, history, impl="none", **job)
    assert all(result["counts"][0] >= 1 and sum(result["counts"]) == 7 for result, _ in eager)
    for kind in kinds:
        for (actual, replays), (expected, _) in zip(run(size, history, **kind, **job), eager, strict=True):
            assert replays >= 5, kind
            assert actual == expected, kind


@pytest.mark.parametrize("name", [*NAMES[:2], *slow(*NAMES[2:])])
def test_replays_equal_eager_steps(forks, name):
    compare(forks.run, *CASES[name])


def components_of(job):
    return job.optimizer.optimizer.chunks[0].engine._components


def leave_a_transpose_stale(job, step):
    """It spares a job without graphs. Those of single layers do not hold the refresh, but only read it."""
    if step == 0:
        weight = job.chunks[0].module.module.decoder.layers[1].mlp.linear_fc2.weight
        old, parts = weight.fp8.transposed.clone(), components_of(job)

        def refresh_all_but_one(refresh, *args):
            refresh(*args)
            if devices.is_capturing(old.device) or job.impl in ("local", "transformer_engine"):
                weight.fp8.transposed.copy_(old)

        for bucket in parts.state.buffer.buckets:
            bucket.weights.after_gather = partial(refresh_all_but_one, bucket.weights.after_gather)
        if (local := parts.updater._local_weights).buckets:  # on one GPU, one launch does that for them all
            local.after_update = partial(refresh_all_but_one, local.after_update)


def move_the_transposes(job, step):
    """Everything that Python reads follows them, so only a graph can notice."""
    if step == 3:
        job.optimizer.wait_for_params()
        local = components_of(job).updater._local_weights  # its one launch has the old addresses
        local.after_update = lambda: [bucket.weights.after_gather(local._kernels) for bucket in local.buckets]
        for bucket in components_of(job).state.buffer.buckets:
            if isinstance(weights := bucket.weights, Fp8BucketStorage):
                job.kept = weights._cache, getattr(job, "kept", None)
                weights._cache = weights._cache.clone()
                for fp8, matrix in zip(weights.storages, weights._matrices, strict=True):
                    fp8.transposed = matrix.views(weights._quantized(cached=True))[2]


def halve_a_weight(job, step):
    if step == 3:
        weight = job.chunks[0].module.module.decoder.layers[1].mlp.linear_fc2.weight
        with torch.no_grad():
            weight.copy_(weight.dequantize() / 2)
        if job.captures_step:
            job.optimizer.reload_model_params()


@pytest.mark.slow
def test_a_write_to_a_weight_reaches_the_replays(forks):
    compare(forks.run, 2, te_layers("tensorwise") | {"plant": halve_a_weight}, [FULL, BOTH])


def go_back_to_eager(job, step):
    for module in job.chunks[0].modules() if step == 5 else ():
        if hasattr(module, "cudagraph_manager"):
            del module.cudagraph_manager


@pytest.mark.slow
def test_eager_steps_may_follow_local_graphs(forks):
    compare(forks.run, 2, FP8 | {"plant": go_back_to_eager}, [LOCAL])


def find_planted_faults(run, kind):
    clean = run(1, history, impl="none", **FP8)[0][0]
    # A replayed step would go on refreshing the old buffer, which hides the move.
    eager_step = kind | {"captures_step": False}
    for plant, graphs in ((leave_a_transpose_stale, kind), (move_the_transposes, eager_step)):
        assert run(1, history, impl="none", plant=plant, **FP8)[0][0] == clean
        assert run(1, history, plant=plant, **graphs, **FP8)[0][0]["state"] != clean["state"], plant


@pytest.mark.parametrize("kind", [BOTH, *slow(LOCAL, TE)], ids=lambda kind: kind["impl"])
def test_a_stale_transpose_and_a_moved_buffer_fail_that_comparison(forks, kind):
    find_planted_faults(forks.run, kind)


@pytest.fixture
def on_gpus(ranks):
    def run(size, function, **options):
        results = ranks.run(size, function, backend="nccl", kernels="auto", **options)
        if options["impl"] != "none" or options.get("captures_step"):
            ranks.stop()  # Megatron keeps its graphs in class attributes
        return results

    ranks.stop()
    return run


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_real_graphs_equal_eager_steps(on_gpus, name):
    size, job, kinds = GPU_CASES[name]
    compare(on_gpus, size, job, [kind for kind in kinds if kind != TE])


@pytest.mark.gpu
@pytest.mark.parametrize("name", TE_GPU_CASES)
def test_real_graphs_equal_eager_steps_with_transformer_engine(on_gpus, name):
    size, job, kinds = TE_GPU_CASES[name]
    real_te.skip_unless_it_runs(job.get("model", {}).get("fp8_recipe"))
    compare(on_gpus, size, job, kinds)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [BOTH, LOCAL], ids=lambda kind: kind["impl"])
def test_planted_faults_show_in_real_graphs(on_gpus, kind):
    find_planted_faults(on_gpus, kind)


def trace_gathers(**kind):
    """Return where the last iteration launched its gathers, and where the capture did."""
    from fp8_distopt.comm.native import NativeTransport
    from tests.integrations.megatron import graphed_jobs, jobs

    graphed_jobs.prepare()
    gather, where, eager, captured = NativeTransport.all_gather, [], [], []

    def noting(*args):
        (captured if devices.is_capturing(torch.device("cpu")) else eager).append(where[-1])
        return gather(*args)

    with jobs.parallel(), patch.object(NativeTransport, "all_gather", noting):
        job = graphed_jobs.GraphedJob(**kind, **FP8)
        for step in range(4):
            eager.clear()
            if step == graphed_jobs.WARM_UP and job.impl == "transformer_engine":
                job.capture_layers()
            job.clear()
            where.append("forward")
            job.backward()
            where.append("step")
            job.optimizer.step()
    return eager, captured


@pytest.mark.parametrize("kind", [FULL, *slow(LOCAL, TE)], ids=lambda kind: kind["impl"])
def test_gathers_still_overlap_the_forward_pass(forks, kind):
    eager, captured = forks.run(2, trace_gathers, **kind)[0]
    if kind is FULL:
        assert not eager and len(captured) > 3 and set(captured) == {"forward"}
    else:
        assert not captured and eager.count("step") == 1 and eager.count("forward") > 2


def find_waiting_layers(**job):
    from tests.integrations.megatron import graphed_jobs, jobs
    from tests.stack import gathers

    graphed_jobs.prepare()
    waited = gathers.watch()
    with jobs.parallel():
        graphed_jobs.GraphedJob(**job).train(4)
    return waited


@pytest.mark.parametrize(
    "job",
    [{"impl": "none"} | te_layers("tensorwise"), *slow(LOCAL | FP8, TE | te_layers("tensorwise"))],
    ids=lambda job: job["impl"],
)
def test_each_layer_waits_for_its_own_weights_and_no_later_ones(forks, job):
    assert forks.run(2, find_waiting_layers, **job) == [{1: True, 2: True}] * 2


def misuse():
    from tests.integrations.megatron import graphed_jobs, jobs

    graphed_jobs.prepare()
    with jobs.parallel():
        for impl, share in (("local", "100%"), ("transformer_engine", r"8\d%")):
            with pytest.warns(UserWarning, match=f"shard_grads=True cannot shard {share}.*{impl}"):
                graphed_jobs.GraphedJob(impl, shard_grads=True, **FP8)
        with pytest.raises(fd.ConfigError, match=r"gather_changes=True .* cannot capture"):
            graphed_jobs.GraphedJob("full_iteration", gather_changes=True, **FP8)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "shard_grads")
            graphed_jobs.GraphedJob("transformer_engine", shard_grads=True)
            job = graphed_jobs.GraphedJob("full_iteration", shard_grads=True, **FP8)

        job.train(3)
        masters = [job.optimizer.full_state(param)["exp_avg"] for _, param in job.named_parameters()]
        job.clear()
        assert job.optimizer.step()[:2] == (True, 0.0)  # no replay, so no gradients, and not the old ones
        for (_, param), before in zip(job.named_parameters(), masters, strict=True):
            torch.testing.assert_close(job.optimizer.full_state(param)["exp_avg"], 0.9 * before)

        job = graphed_jobs.GraphedJob("none", model={"params_dtype": torch.float16})
        with (
            pytest.raises(fd.ConfigError, match="dynamic loss scale"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            job.optimizer.step()

        job = graphed_jobs.GraphedJob("none", ddp={"overlap_grad_reduce": False})
        job.config.finalize_model_grads_func = None
        job.clear()
        job.backward()
        with (
            pytest.raises(fd.UsageError, match="holds only one of"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            job.optimizer.step()
        dist.barrier()


def use_the_loss_scale_as_a_value():
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        adam = {"initial_loss_scale": 2.0**40, "hysteresis": 1}
        job = jobs.Job("ours", model={"params_dtype": torch.float16}, adam=adam)
        x, before = torch.ones(1, requires_grad=True), job.optimizer.get_loss_scale()
        (job.optimizer.scale_loss(x) + job.optimizer.scale_loss(x)).backward()
        assert x.grad == 2.0**41
        assert not job.step()[1]
        assert (before, job.optimizer.get_loss_scale()) == (2.0**40, 2.0**39)


def test_only_a_graph_gets_a_loss_scale_that_changes_in_place(forks):
    forks.run(1, use_the_loss_scale_as_a_value)


def test_what_a_graph_cannot_do_is_named(forks):
    forks.run(2, misuse)
