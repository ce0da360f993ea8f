"""Muon on any release, without emerging-optimizers. `tests/megatron_lm` compares it with Megatron's own."""

import importlib
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import fp8_distopt as fd
from fp8_distopt.owners import OwnerLoads
from tests import oracle
from tests.integrations.megatron.layouts import EXPERTS, SEQUENCE, largest_gaps
from tests.tiers import slow

pytestmark = pytest.mark.integration

GATED = {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
LIKE_TORCH = {"coefficient_type": "simple", "scale_mode": "shape_scaling", "split_qkv": False}
UNSHARDED = {"ddp": {"use_distributed_optimizer": False}, "adam": {"use_distributed_optimizer": False}}


def states(job):
    return {name: job.optimizer.full_state(param) for name, param in job.named_parameters()}


def gaps_to_torch(tp_mode):
    """After one step the momentum is a multiple of the gradient, which is all that torch's Muon needs."""
    from tests.integrations.megatron import jobs

    with jobs.parallel(tp=2):
        job = jobs.Job("ours", SEQUENCE, muon=LIKE_TORCH | {"tp_mode": tp_mode}, fp8={"recipe": "current"})
        before, lr = states(job), job.optimizer.param_groups[0]["lr"]
        job.step()

        def whole(name, shard):
            shards = [torch.empty_like(shard) for _ in range(2)]
            dist.all_gather(shards, shard.contiguous(), job.chunks[0].tp_group)
            if "position" in name:
                assert torch.equal(*shards)
                return shard.clone()
            return torch.cat(shards, dim=int("proj" in name or "fc2" in name))

        gaps = {}
        for name, state in states(job).items():
            if "momentum_buffer" in state:
                weight = torch.nn.Parameter(start := whole(name, before[name]["master"]))
                start, weight.grad = start.clone(), whole(name, state["momentum_buffer"])
                torch.optim.Muon([weight], lr, weight_decay=0.1).step()
                gap = (whole(name, state["master"]) - weight).norm() / (weight - start).norm()
                gaps[name.split(".")[-2]] = gap.item()
        return gaps


def gaps_by_mode():
    return {mode: gaps_to_torch(mode) for mode in ("duplicated", "distributed", "blockwise")}


def test_shards_are_orthogonalized_together_unless_the_mode_is_blockwise(ranks):
    for gaps in ranks.run(4, gaps_by_mode):
        linears = {"linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"}
        assert set(gaps["duplicated"]) == {"position_embeddings", *linears}
        assert max(*gaps["duplicated"].values(), *gaps["distributed"].values()) < 0.1, gaps
        assert min(gaps["blockwise"][name] for name in linears) > 0.2, gaps


def build_as_the_frameworks_do():
    from megatron.core.optimizer import OptimizerConfig, muon

    from tests.integrations.megatron import jobs

    with jobs.parallel(), jobs.ours.install(kernels="torch"):
        config = jobs.model_config()
        ddp_config = jobs.DistributedDataParallelConfig()
        chunks = [jobs.ours.DistributedDataParallel(config, ddp_config, *jobs.build_chunks(config))]
        settings = OptimizerConfig(lr=0.1, bf16=True)
        settings.optimizer, settings.muon_use_nesterov, settings.muon_nesterov = "dist_muon", True, True
        optimizer = muon.get_megatron_muon_optimizer(
            config=settings, model_chunks=chunks, layer_wise_distributed_optimizer=True
        )
        assert isinstance(optimizer, jobs.ours.MegatronOptimizer)
        return [(group["optimizer"], group.get("nesterov")) for group in optimizer.param_groups]


def test_install_replaces_the_function_that_builds_muon(ranks):
    assert ranks.run(2, build_as_the_frameworks_do)[0] == [("muon", True), ("adam", None), ("adam", None)]


def build_unlike_peers():
    from tests.integrations.megatron import jobs

    with jobs.parallel(tp=2):
        # Only the second tensor-parallel group disagrees, and only about its number of all-reduces.
        with pytest.raises(fd.RankMismatchError, match=r"Ranks \[2, 3\] are a tensor-parallel group"):
            jobs.Job("ours", muon={"tp_mode": "distributed", "num_ns_steps": 5 + (dist.get_rank() == 3)})

        def assign(loads, pieces, ranks, assign=OwnerLoads.assign):
            return [(owner + dist.get_rank()) % 2 for owner in assign(loads, pieces, ranks)]

        with patch.object(OwnerLoads, "assign", assign), pytest.raises(fd.RankMismatchError, match="Muon"):
            jobs.Job("ours", muon={})


def test_tensor_parallel_peers_that_would_hang_raise_on_all_ranks(ranks):
    ranks.run(4, build_unlike_peers)


def save_and_resume(folder, parallel, **options):
    from tests.integrations.megatron import jobs

    with jobs.parallel(**parallel):
        job = jobs.Job("ours", muon={}, **options)
        job.train(2)
        job.save(folder)
        resumed = jobs.Job("ours", muon={}, seed=7, **options)
        resumed.load(folder)
        assert resumed.train(2) == job.train(2)


def load_and_save(source, target, parallel, **options):
    from tests.integrations.megatron import jobs

    with jobs.parallel(**parallel):
        job = jobs.Job("ours", muon={"num_ns_steps": 3}, seed=7, **options)
        job.load(source)
        assert job.optimizer.param_groups[0]["ns_steps"] == 3  # as in Megatron, the config sets it
        for _, param in job.named_parameters():
            oracle.assert_is_cast_of(param, job.optimizer.full_state(param)["master"])
        job.save(target)
        with pytest.raises(fd.ConfigError, match="state of muon and adam, and this run uses adam"):
            jobs.Job("ours", **options).load(source)


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ((4, {"tp": 2}), (2, {"pp": 2}), {"model": GATED, "fp8": {"recipe": "delayed"}}),
        *slow(((4, {"ep": 2}), (2, {"pp": 2, "vp": 2}), {"model": EXPERTS | {"num_layers": 4}})),
    ],
    ids=["tp2-dp2-to-pp2", "experts"],
)
def test_a_checkpoint_resumes_bit_for_bit_and_reshards(ranks, tmp_path, first, second, options):
    from tests.integrations.megatron.test_checkpoint import optimizer_tensors

    for folder in (folders := [tmp_path / "a", tmp_path / "b"]):
        folder.mkdir()
    ranks.run(first[0], save_and_resume, folder=folders[0], parallel=first[1], **options)
    ranks.run(second[0], load_and_save, source=folders[0], target=folders[1], parallel=second[1], **options)
    saved, again = map(optimizer_tensors, folders)
    momenta = [tensor for key, tensor in saved.items() if ".momentum_buffer." in key]
    assert len(momenta) >= 5 and all(tensor.any() for tensor in momenta)
    torch.testing.assert_close(again, saved, rtol=0, atol=0)


def resume_from_torch_files(folder, form):
    from tests.integrations.megatron import jobs, saved_state

    def job(**options):
        return jobs.Job("ours", EXPERTS, **({} if form == "distributed" else UNSHARDED), **options)

    with jobs.parallel(ep=2):
        own = folder / f"mp_rank_{jobs.parallel_state.get_expert_model_parallel_rank()}"
        own.mkdir(exist_ok=True)
        name = own / f"layer_wise_optimizer_{dist.get_rank()}.pt"
        saved, resumed = job(muon={}), job(muon={}, seed=7)
        saved.train(2)
        if form == "layer-wise":  # Megatron-LM's calls up to 0.19
            with pytest.raises(fd.CheckpointError, match=r"layer_wise_optimizer.*are not read"):
                resumed.optimizer.load_state_dict_from_file(name)
            with saved.optimizer.checkpointer.torch_format():
                saved.optimizer.save_state_dict_to_file(name)
            resumed.optimizer.load_state_dict_from_file(name)
            resumed.scheduler.load_state_dict(saved.scheduler.state_dict())
            resumed.steps = saved.steps
        else:
            saved_state.save_as_torch(saved, folder)
            saved_state.load_as_torch(resumed, folder)
            with pytest.raises(fd.ConfigError, match="state of muon and adam, and this run uses adam"):
                saved_state.load_as_torch(job(), folder)
        assert resumed.train(1) == saved.train(1)
        torch.testing.assert_close(states(resumed), states(saved), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["layer-wise", *slow("distributed", "whole")])
def test_the_torch_format_resumes_bit_for_bit(ranks, tmp_path, form):
    ranks.run(2, resume_from_torch_files, folder=tmp_path, form=form)


def load_adams(folder):
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        jobs.Job("ours").save(folder)
        with pytest.raises(fd.ConfigError, match=r"state of adam, and this run uses muon.*--no-load-optim"):
            jobs.Job("ours", muon={}).load(folder)


def test_adams_checkpoint_is_refused(ranks, tmp_path):
    ranks.run(2, load_adams, folder=tmp_path)


def load_other_runs(folder):
    from tests.integrations.megatron import jobs

    saved_groups = importlib.import_module("fp8_distopt.integrations.megatron.checkpoint.groups")

    def as_0_16_saves(groups, *arguments, settings=saved_groups.section_settings):
        old = [
            {"momentum_beta" if key == "momentum" else key: group[key] for key in group if key != "optimizer"}
            for group in groups
        ]
        return settings(old, *arguments)

    def with_adam_for_positions(*arguments, build=jobs.build_chunks):
        chunks = build(*arguments)
        chunks[0].module.embedding.position_embeddings.weight.use_muon = False
        return chunks

    with jobs.parallel():
        (saved := jobs.Job("ours", muon={"momentum": 0.8})).train(1)
        with patch.object(saved_groups, "section_settings", as_0_16_saves):
            saved.save(folder)
        (resumed := jobs.Job("ours", muon={}, seed=7)).load(folder)
        assert resumed.train(2) == saved.train(2)
        with patch.object(jobs, "build_chunks", with_adam_for_positions):
            other = jobs.Job("ours", muon={})
        with pytest.raises(fd.ConfigError, match=r"position_embeddings\.weight' has Muon in only one"):
            other.load(folder)


def test_the_groups_of_megatron_0_16_load_and_a_changed_algorithm_is_named(ranks, tmp_path):
    ranks.run(2, load_other_runs, folder=tmp_path)


def owned_by_chunk():
    from tests.integrations.megatron import jobs

    with jobs.parallel(pp=2, vp=2):
        job = jobs.Job("ours", {"ffn_hidden_size": 512, "gated_linear_unit": True}, muon={}, positions="rope")
        shard_of = job.optimizer.optimizer.shard_of
        return sum(shard_of(p).numel for name, p in job.named_parameters() if "linear_fc1.weight" in name)


def test_interleaved_chunks_give_their_largest_matrices_to_different_ranks(ranks):
    assert ranks.run(4, owned_by_chunk) == [2 * 512 * 32] * 4


def train_replicated(**options):
    from tests.integrations.megatron import jobs

    with jobs.parallel(tp=2, instances=options.get("ddp", {}).get("num_distributed_optimizer_instances", 1)):
        model, muon = SEQUENCE | EXPERTS | {"moe_router_topk": 4}, {"tp_mode": "distributed"}
        job = jobs.Job("ours", model, muon=muon | {"extra_scale_factor": 0.2}, **options)
        steps = job.train(3)
        return steps, jobs.digest(
            *(p for name, p in job.named_parameters() if "posi" in name or "router" in name)
        )


@pytest.mark.slow
def test_replicated_matrices_stay_bit_equal_in_any_layout(ranks):
    compact = {"precision": "compact", "shard_grads": True}
    layouts = {}, {"node_size": 4} | compact, {"ddp": {"num_distributed_optimizer_instances": 2}} | compact
    flat, *others = (ranks.run(8, train_replicated, **options) for options in layouts)
    for results in (flat, *others):
        assert results == results[:1] * 8
        assert max(largest_gaps(results[0][0], flat[0][0])) < 1e-2


def clip_logits(**options):
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        job = jobs.Job("ours", muon={}, **options)
        job.train(1)
        attention = job.chunks[0].module.module.decoder.layers[0].self_attention
        weight = attention.linear_qkv.weight
        before = job.optimizer.full_state(weight)["master"]
        job.config.qk_clip = True
        attention.core_attention.current_max_attn_logits = torch.full((4,), 4 * job.config.qk_clip_threshold)
        attention.clip_qk()
        job.config.qk_clip = False
        job.train(1)
        after = job.optimizer.full_state(weight)["master"]
        return (after.view(4, 3, -1).norm(dim=(0, 2)) / before.view(4, 3, -1).norm(dim=(0, 2))).tolist()


@pytest.mark.parametrize("options", [{}, *slow({"fp8": {"recipe": "current"}})], ids=["bf16", "fp8"])
def test_qk_clip_reaches_the_masters(ranks, options):
    assert ranks.run(2, clip_logits, **options)[0] == pytest.approx([0.5, 0.5, 1], abs=0.03)
