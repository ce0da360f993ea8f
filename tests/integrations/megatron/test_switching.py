"""Switching a run over from Megatron's optimizer, in each format that it saves, and `--ckpt-format torch`."""

import pytest
import torch

import fp8_distopt as fd
from tests.integrations.megatron.layouts import EXPERTS
from tests.integrations.megatron.test_checkpoint import GATED, assert_continues
from tests.tiers import slow

pytestmark = pytest.mark.integration

BUCKETS = {"overlap_grad_reduce": True}
PLAIN = {
    "ddp": {"use_distributed_optimizer": False, "overlap_param_gather": False},
    "adam": {"use_distributed_optimizer": False},
}
FP32 = {"params_dtype": torch.float32}
FP16 = {"model": {"params_dtype": torch.float16}, "adam": {"initial_loss_scale": 2.0**10}}
FIRST_APART = {"adam": {"overlap_param_gather_with_optimizer_step": True, "overlap_param_gather": True}}


def save(job, folder, layout):
    from tests.integrations.megatron import saved_state

    if layout == "torch":
        return saved_state.save_as_torch(job, folder)
    metadata = saved_state.DEFAULT_LAYOUT | {"distrib_optim_sharding_type": layout}
    return job.save(folder, {key: value for key, value in metadata.items() if value is not None})


def load(job, folder, layout):
    from tests.integrations.megatron import saved_state

    return saved_state.load_as_torch(job, folder) if layout == "torch" else job.load(folder)


def run(side, folder, layout, parallel, resumes, **options):
    """Save after two steps, or load that. Return the state at that point, and the next two steps."""
    from tests.integrations.megatron import jobs, saved_state

    with jobs.parallel(**parallel):
        job = jobs.Job(side, seed=77 * resumes, **options)
        if resumes:
            load(job, folder, layout)
        else:
            job.train(2)
            save(job, folder, layout)
        return saved_state.state_of(job), job.train(2)


def assert_switches(first, second):
    before, after = (
        {key: own for state, _ in results for key, own in state.items()} for results in (first, second)
    )
    assert after == before and {step for _, step in after.values()} == {2}
    assert_continues(second[0][1], first[0][1])


# Each has the layout, the rank counts that save and load, the parallel sizes, and the jobs' options.
CASES = {
    "default": ("dp_reshardable", 2, 2, {}, {"model": GATED, "ddp": BUCKETS}),
    "experts-fewer-ranks": ("dp_reshardable", 4, 2, {"ep": 2}, {"model": EXPERTS}),
    "plain": (None, 2, 2, {}, {"model": GATED} | PLAIN),
    "torch-experts": ("torch", 2, 2, {"ep": 2}, {"model": EXPERTS, "ddp": BUCKETS}),
    "torch-plain": ("torch", 2, 2, {}, PLAIN),
}
SLOW_CASES = {
    "interleaved": ("dp_reshardable", 2, 2, {"pp": 2, "vp": 2}, {"ddp": BUCKETS}),
    "tp2-more-ranks": ("dp_reshardable", 2, 4, {"tp": 2}, {"ddp": BUCKETS | {"grad_reduce_in_fp32": False}}),
    "first-chunk-apart": ("dp_reshardable", 2, 2, {"pp": 2, "vp": 2}, FIRST_APART),
    "instances": (
        "dp_reshardable",
        4,
        4,
        {"instances": 2},
        {"ddp": {"num_distributed_optimizer_instances": 2}},
    ),
    "fp16": ("dp_reshardable", 2, 2, {}, FP16),
    "gather-scatter": ("dp_zero_gather_scatter", 2, 2, {"ep": 2}, {"model": EXPERTS}),
    "plain-fp32-experts": (None, 2, 2, {"ep": 2}, {"model": EXPERTS | FP32} | PLAIN),
    "torch-interleaved": ("torch", 2, 4, {"pp": 2, "vp": 2}, {"ddp": BUCKETS}),
    "torch-experts-dp4": ("torch", 4, 4, {"ep": 2}, {"model": EXPERTS}),
    "torch-plain-fp32-experts": ("torch", 2, 2, {"ep": 2}, {"model": EXPERTS | FP32} | PLAIN),
}
ALL_CASES = CASES | SLOW_CASES


def switch(ranks, folder, name, first, second):
    layout, saving, loading, parallel, options = ALL_CASES[name]
    shared = {"folder": folder, "layout": layout, "parallel": parallel, **options}
    saved = ranks.run(saving, run, side=first, resumes=False, **shared)
    assert_switches(saved, ranks.run(loading, run, side=second, resumes=True, **shared))


@pytest.mark.parametrize("name", [*CASES, *slow(*SLOW_CASES)])
def test_megatrons_state_loads_bit_for_bit(ranks, tmp_path, name):
    switch(ranks, tmp_path, name, "megatron", "ours")


@pytest.mark.parametrize(
    "name", ["torch-experts", *slow("torch-plain", *(name for name in SLOW_CASES if "torch" in name))]
)
def test_megatron_loads_our_torch_format(ranks, tmp_path, name):
    switch(ranks, tmp_path, name, "ours", "megatron")


@pytest.mark.parametrize("options", [{}, *slow(PLAIN)], ids=["distributed", "plain"])
@pytest.mark.slow
def test_the_torch_format_resumes_bit_for_bit(ranks, tmp_path, options):
    shared = {"side": "ours", "folder": tmp_path, "layout": "torch", "parallel": {}, **options}
    shared |= {"fp8": {"recipe": "delayed"}, "precision": "compact"}
    assert ranks.run(2, run, resumes=False, **shared) == ranks.run(2, run, resumes=True, **shared)


def load_under_other_flags(folder):
    from tests.integrations.megatron import jobs, saved_state

    with jobs.parallel():
        theirs = jobs.Job("megatron", ddp=BUCKETS | {"bucket_size": 1000, "grad_reduce_in_fp32": False})
        theirs.train(2)
        theirs.save(folder, saved_state.DEFAULT_LAYOUT)
        ours = jobs.Job("ours", seed=1, ddp={"bucket_size": None}, fp8={}, shard_grads=True)
        addresses = [
            param.fp8.data.data_ptr() for _, param in ours.named_parameters() if hasattr(param, "fp8")
        ]
        ours.load(folder)
        assert saved_state.state_of(ours) == saved_state.state_of(theirs)
        assert addresses == [p.fp8.data.data_ptr() for _, p in ours.named_parameters() if hasattr(p, "fp8")]

        alone = jobs.Job("ours", seed=2)  # the optimizer by itself, with no metadata, and strictly
        template = {"optimizer": alone.optimizer.sharded_state_dict({}, is_loading=True)}
        state, missed, unexpected = jobs.dist_checkpointing.load(template, str(folder), strict="return_all")
        assert not unexpected and not [key for key in missed if "optimizer" in key]
        alone.optimizer.load_state_dict(state["optimizer"])
        assert saved_state.state_of(alone) == saved_state.state_of(theirs)


def test_the_saved_buckets_need_not_be_those_of_this_runs_flags(ranks, tmp_path):
    ranks.run(2, load_under_other_flags, folder=tmp_path)


def load_what_does_not_fit(folder, layout):
    from tests.integrations.megatron import jobs, saved_state

    def refused(job, message):
        moments = [
            job.optimizer.full_state(p)["exp_avg"] for _, p in job.named_parameters() if p.requires_grad
        ]
        with pytest.raises(fd.ConfigError, match=rf"does not fit this job: {message}.*load_optim=False"):
            load(job, folder, layout)
        after = [job.optimizer.full_state(p)["exp_avg"] for _, p in job.named_parameters() if p.requires_grad]
        assert jobs.digest(*after) == jobs.digest(*moments)

    def job_with(change):
        """Only the last stage differs from the saved run, so the first has to be told."""

        def build(*args):
            (chunk,) = original(*args)
            if chunk.module.post_process:
                change(chunk.module.decoder.layers)
            return [chunk]

        original = jobs.build_chunks
        with jobs.patch.object(jobs, "build_chunks", build):
            return jobs.Job("ours", seed=1, **options)

    def swap_layers(layers):
        layers._modules["0"] = layers._modules.pop("0")

    options = {"model": {"num_layers": 4}, "tied": False}
    with jobs.parallel(pp=2):
        theirs = jobs.Job("megatron", **options)
        theirs.train(1)
        save(theirs, folder, layout)
        refused(job_with(lambda layers: layers[0].mlp.linear_fc1.weight.requires_grad_(False)), "")
        refused(job_with(swap_layers), "the master in the place of")
        fitting = job_with(lambda layers: None)
        load(fitting, folder, layout)
        assert saved_state.state_of(fitting) == saved_state.state_of(theirs)
    if layout != "torch":
        with jobs.parallel():
            refused(jobs.Job("ours", **options), r"it was saved by 2 model-parallel rank\(s\), not 1")


@pytest.mark.parametrize("layout", ["dp_reshardable", *slow("torch")])
@pytest.mark.slow
def test_state_that_does_not_fit_is_refused_on_all_ranks(ranks, tmp_path, layout):
    ranks.run(2, load_what_does_not_fit, folder=tmp_path, layout=layout)


class NotPlainData:
    pass


def misuse_the_torch_format(folder):
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        job = jobs.Job("ours")
        with pytest.raises(fd.CheckpointError, match="could not be written"):
            job.optimizer.save_parameter_state(str(folder / "absent" / "state.pt"))
        with pytest.raises(fd.CheckpointError, match="Only a run with --use-distributed-optimizer"):
            job.optimizer.load_parameter_state(str(folder / "absent.pt"))
        with pytest.raises(fd.CheckpointError, match="more than plain data"):
            job.optimizer.load_parameter_state(str(folder / "object.pt"))
        assert job.step()[1]
    with jobs.parallel(tp=2), pytest.raises(fd.ConfigError, match="would write the same file"):
        jobs.Job("ours").optimizer.save_parameter_state(str(folder / "shared.pt"))


def test_the_torch_format_reports_bad_files_on_all_ranks(ranks, tmp_path):
    torch.save({"buckets_coalesced": NotPlainData()}, tmp_path / "object.pt")
    ranks.run(2, misuse_the_torch_format, folder=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["object.pt"]


def gather_on_one_rank():
    from tests.integrations.megatron import jobs

    with jobs.parallel():
        job = jobs.Job("ours", **PLAIN)
        if torch.distributed.get_rank() == 0:
            with pytest.raises(fd.RankMismatchError, match="Call it on every rank"):
                job.optimizer.state_dict()
        torch.distributed.barrier()


@pytest.mark.slow
def test_a_whole_state_dict_on_one_rank_is_an_error(ranks):
    ranks.run(2, gather_on_one_rank)
    ranks.stop()


def load_padded_buckets(folder):
    from megatron.core import __version__

    from tests.integrations.megatron import jobs, saved_state

    with jobs.parallel():
        theirs = jobs.Job("megatron", ddp=BUCKETS)
        theirs.train(1)
        theirs.save(folder)
        ours = jobs.Job("ours", seed=1)
        if tuple(map(int, __version__.split(".")[:2])) < (0, 20):
            with pytest.raises(fd.ConfigError, match="shifts its state in a fully reshardable save"):
                ours.load(folder)
        else:
            ours.load(folder)
            assert saved_state.state_of(ours) == saved_state.state_of(theirs)


def test_a_fully_reshardable_save_that_megatron_got_wrong_is_refused(ranks, tmp_path):
    ranks.run(2, load_padded_buckets, folder=tmp_path)
