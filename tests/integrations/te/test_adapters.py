import pytest
import torch

from fp8_distopt.integrations.nemo import MegatronDistributedFusedAdam
from tests import oracle
from tests.integrations.apex.test_overlap import build as build_lazy
from tests.integrations.te import support
from tests.integrations.te.support import ADAM, RECIPES, Model, on_ranks

pytestmark = pytest.mark.integration

CLIP = 0.05


def follow_adamw(name, start):
    """`start(model, fuse)` gives a function that steps on two micro-batches, and one that reads the state.

    Only the unfused run has gradients for the oracle to see, so the fused one is compared with that.
    """
    moments = []
    for fuse in (False, True):
        model = Model(name, fuse=fuse)
        judge = None if fuse else support.oracle_for(model, max_grad_norm=CLIP)
        take_step, state_of = start(model, fuse)
        for step in range(2):
            take_step(step)
            if judge is not None:
                judge.step()
                support.assert_follows(judge, state_of)
            for weight in model.quantized:
                support.assert_is_cast_of(weight, state_of(weight)["master"], name)
        moments.append([state_of(param)["exp_avg"] for param in model.parameters()])
    for unfused, fused in zip(*moments, strict=True):
        torch.testing.assert_close(fused, unfused, rtol=0, atol=1e-5 * unfused.abs().max().item())


@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2)
def test_apex_and_nemo(name):
    from fp8_distopt.integrations.apex import DistributedFusedAdam
    from fp8_distopt.integrations.nemo import MegatronDistributedFusedAdam

    def start(model, fuse):
        options = ADAM | {"device": "cpu", "bucket_cap_mb": 0.2}
        if name in ("delayed", "blockwise"):
            optimizer = MegatronDistributedFusedAdam(
                model.parameters(), contiguous_grad_buffer=True, **options
            )
            optimizer.init_params_bucket(model.quantized, param_sync_dtype=torch.uint8)
            optimizer.init_params()
        else:
            optimizer = DistributedFusedAdam(model.parameters(), model=model, **options)

        def take_step(step):
            optimizer.zero_grad()
            with optimizer.no_sync():
                model(step).backward()
            model(step + 5).backward()
            optimizer.clip_grad_norm(CLIP)
            optimizer.step()

        return take_step, optimizer.full_state

    follow_adamw(name, start)


@pytest.mark.parametrize("name", RECIPES)
@on_ranks(2)
def test_apex_state_dict(name):
    from fp8_distopt.integrations.apex import DistributedFusedAdam

    (model, optimizer), (other, fresh) = (
        (model := Model(name, seed), DistributedFusedAdam(model.parameters(), device="cpu"))
        for seed in (0, 1)
    )
    support.train(model, optimizer, range(2))
    fresh.load_state_dict(optimizer.state_dict())
    assert torch.equal(
        *(o.full_state(m.up.weight)["master"] for m, o in ((model, optimizer), (other, fresh)))
    )
    support.assert_current(other, fresh)


@on_ranks(2)
def test_megatron():
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

    from fp8_distopt.integrations import megatron as ours
    from tests.integrations.megatron import jobs

    built = []

    def start(model, fuse):
        config = jobs.model_config(
            params_dtype=torch.float32, gradient_accumulation_fusion=fuse, fp8="hybrid"
        )
        overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True, "fp8_param_gather": True}
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, bucket_size=50000, **overlaps
        )
        chunk = ours.DistributedDataParallel(config, ddp_config, model)
        adam = OptimizerConfig(**ADAM, clip_grad=CLIP, use_distributed_optimizer=True)
        optimizer = ours.get_megatron_optimizer(adam, [chunk], config_overrides={})  # decays biases too
        built.append((model, optimizer))
        assert not hasattr(model.up.weight, "get_main_grad")  # Megatron would take it for FSDP's

        def take_step(step):
            chunk.zero_grad_buffer()
            with chunk.no_sync():
                chunk(step).backward()
            chunk(step + 5).backward()
            chunk.finish_grad_sync()
            assert optimizer.step()[0]

        return take_step, optimizer.full_state

    with jobs.parallel():
        for name in RECIPES:
            follow_adamw(name, start)
            (saved, saver), (model, optimizer) = built[-2:]
            support.train(saved, saver, [9])
            optimizer.reload_model_params(saved.state_dict())
            assert torch.equal(
                optimizer.full_state(model.up.weight)["master"], support.values(saved.up.weight)
            )
            shards = make_sharded_tensors_for_checkpoint(saved.state_dict(keep_vars=True), "")
            state = saver.sharded_state_dict(shards)
            optimizer.load_state_dict(dict_list_map_outplace(lambda x: getattr(x, "data", x), state))
            master = saver.full_state(saved.up.weight)["master"]
            assert torch.equal(optimizer.full_state(model.up.weight)["master"], master)
            support.assert_is_cast_of(model.up.weight, master, name)


@pytest.mark.parametrize("name", ["current", "mxfp8"])
@on_ranks(2)
def test_nemo_overlaps_the_gathers_without_a_model(name):
    results = []
    for overlap in (False, True):
        model = Model(name, fuse=True)
        optimizer, events = build_lazy(MegatronDistributedFusedAdam, model, overlap, bucket_cap_mb=0.2)
        model.up.register_forward_hook(lambda *_, events=events: events.append("first layer"))
        for step in range(3):
            events.clear()
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
        assert (
            "gather ends" in events[events.index("first layer") : events.index("reduce starts")]
        ) == overlap
        results.append(support.snapshot(model, optimizer))
    oracle.assert_same_snapshots(*results)
