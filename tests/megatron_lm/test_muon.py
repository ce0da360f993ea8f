"""Against Megatron's own Muon, which runs on the emerging-optimizers package."""

import functools
import os

import pytest
import torch

from tests.integrations.megatron.layouts import EXPERTS as EXPERT_MODEL
from tests.megatron_lm.test_graphs import COMMON, with_graphs_and_a_nan
from tests.megatron_lm.test_parity import EXPERTS, FP8, SMALL_BUCKETS, TP2
from tests.stack.loop import OVERLAP, assert_agree, pretrain

MUON = "--optimizer muon --muon-extra-scale-factor 0.2"
LAYER_WISE = "--use-distributed-optimizer"  # a base flag, which selects that under Muon
MLA = (
    "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 32 --qk-head-dim 8 --qk-pos-emb-head-dim 8 "
    "--v-head-dim 16 --rope-type rope"
)
GQA = {"num_attention_heads": 8, "num_query_groups": 4, "add_bias_linear": False, "num_layers": 1}
ROUTED = GQA | EXPERT_MODEL | {"num_moe_experts": 2, "moe_router_pre_softmax": True}
TP_MODES = [{"tp_mode": mode} for mode in ("blockwise", "duplicated", "distributed")]
# The number of ranks, the parallel sizes, the model, and each `muon_*` setting to try.
UPDATES = {
    "dp2": (
        2,
        {},
        GQA,
        [
            {},
            {"nesterov": True, "momentum": 0.5, "split_qkv": False},
            {"scale_mode": "unit_rms_norm", "extra_scale_factor": 0.3, "scalar_optimizer": "lion"},
            {"scale_mode": "shape_scaling", "split_qkv_per_head": True},
        ],
    ),
    "tp2": (2, {"tp": 2}, GQA, [*TP_MODES, {"split_qkv_per_head": True, "tp_mode": "auto"}]),
    "interleaved-dp2": (4, {"pp": 2, "vp": 2}, GQA | {"num_layers": 4}, [{}]),
    "experts-tp2-ep2": (4, {"tp": 2, "ep": 2}, ROUTED | {"sequence_parallel": True}, TP_MODES[2:]),
}


def updates_of(side, model, muon):
    """Return how three FP32 steps change each matrix."""
    from tests.integrations.megatron import jobs

    plain = {"use_distributed_optimizer": False}
    model = model | {"params_dtype": torch.float32}
    job = jobs.Job(side, model, plain, plain, muon={"fp32_matmul_prec": "highest"} | muon, shard_grads=True)
    before = {name: param.detach().clone() for name, param in job.named_parameters() if param.dim() == 2}
    job.train(3)
    if side == "ours":
        job.optimizer.wait_for_params()
    return {name: param.detach() - before[name] for name, param in job.named_parameters() if name in before}


def largest_gap(actual, expected):
    return max(((actual[name] - update).norm() / update.norm()).item() for name, update in expected.items())


def compare_updates(parallel, model, settings):
    from tests.integrations.megatron import jobs

    with jobs.parallel(**parallel):
        ours, theirs = ([updates_of(side, model, muon) for muon in settings] for side in ("ours", "megatron"))
    replicated = [
        jobs.digest(own[name]) for own in ours for name in own if "posi" in name or "router" in name
    ]
    return list(map(largest_gap, ours, theirs)), largest_gap(ours[0], theirs[-1]), replicated


@pytest.mark.parametrize("name", UPDATES)
def test_each_matrix_is_updated_as_by_megatrons_muon(forks, name):
    size, parallel, model, settings = UPDATES[name]
    results = forks.run(size, compare_updates, parallel=parallel, model=model, settings=settings)
    for gaps, to_other_settings, replicated in results:
        print("largest gaps:", *(f"{gap:.1e}" for gap in gaps))
        assert max(gaps) < 2e-3
        assert len(settings) == 1 or to_other_settings > 0.2
        assert "pp" in parallel or (replicated and replicated == results[0][2])


def test_the_coefficients_are_those_of_emerging_optimizers():
    from emerging_optimizers.orthogonalized_optimizers import muon_utils

    from fp8_distopt.integrations.megatron.muon_settings import CHOICES, MuonSettings

    assert {*CHOICES["coefficient_type"], "custom"} == set(muon_utils.NSCoeffT.__args__)
    for kind in CHOICES["coefficient_type"]:
        used = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                muon_utils, "newton_schulz_step", lambda x, *abc, tp_group, to=used: [to.append(abc), x][1]
            )
            muon_utils.newton_schulz(torch.eye(2), 13, kind)
        settings = MuonSettings(coefficient_type=kind, num_ns_steps=13)
        assert settings.fixed_hyperparameters()["ns_coefficients"] == tuple(used)


# The flags of both runs, and the base flags to leave out.
LOOPS = {
    "dp2-mla": (f"--optimizer dist_muon --muon-nesterov {MLA} --muon-split-mla-qkv", LAYER_WISE),
    "tp2": (
        f"{TP2} --muon-tp-mode layer_sharded --muon-no-split-qkv --muon-coefficient-type polar_express",
        "",
    ),
    "fp8": (f"{FP8} mxfp8 --fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag --num-layers 1", ""),
}


@pytest.mark.parametrize("name", LOOPS)
def test_losses_follow_megatrons_muon(forks, name):
    flags, without = LOOPS[name]
    flags = f"{MUON} {flags} {SMALL_BUCKETS}"
    expected = pretrain(forks, 2, "megatron", flags, without=without)
    overlap = "" if without else OVERLAP
    actual = pretrain(forks, 2, "ours", f"{flags} {overlap}", without=without)
    assert expected.losses[6] < 0.9 * expected.losses[1]
    pairs = zip(actual[:2], expected[:2], strict=True)
    gaps = (max(abs(ours[step] / theirs[step] - 1) for step in ours) for ours, theirs in pairs)
    print("largest gaps: loss {:.3%}, norm {:.2%}".format(*gaps))
    assert_agree(actual, expected)


def test_a_replayed_step_is_bit_equal_to_an_eager_one(forks):
    flags = f"{COMMON} {MUON} --tensor-model-parallel-size 2 --muon-tp-mode distributed --num-layers 1"
    graphs = ("", "--optimizer-cuda-graph")
    eager, replayed = (
        pretrain(forks, 2, "ours", f"{flags} {g}", setup=with_graphs_and_a_nan) for g in graphs
    )
    assert min(replayed.extras) >= 5 and eager.skipped
    assert repr(replayed[:3]) == repr(eager[:3])


def after_resume(run):
    return run._replace(losses={n: run.losses[n] for n in (4, 5)}, norms={n: run.norms[n] for n in (4, 5)})


def save(forks, side, folder, flags, **options):
    flags = f"{MUON} {flags} --train-iters 5 --save {folder} --save-interval 3"
    return after_resume(pretrain(forks, 2, side, flags, **options))


def resume(forks, size, folder, flags, **options):
    return pretrain(
        forks, size, "ours", f"{MUON} {flags} --train-iters 5 --load {folder} --ckpt-step 3", **options
    )


def trust_checkpoints():
    os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1"


@pytest.mark.parametrize(
    ("flags", "without"),
    [
        ("--fp8-format hybrid --fp8-recipe delayed --fp8-param-gather", ""),
        ("--ckpt-format torch", LAYER_WISE),
    ],
    ids=["fp8", "torch"],
)
def test_a_run_resumes_bit_for_bit(forks, tmp_path, flags, without):
    options = {"without": without, "setup": trust_checkpoints}
    expected = save(forks, "ours", tmp_path, flags, **options)
    assert resume(forks, 2, tmp_path, flags, **options) == expected


def watch_state(side):
    """Read this rank's masters and momenta, where it has them whole, before the step after the save."""
    from megatron.training import training

    from tests.integrations.megatron.jobs import digest

    found = {}

    def state_of(optimizer, param):
        if side == "ours":
            return optimizer.full_state(param)
        links = [
            inner
            for link in optimizer.chained_optimizers
            for inner in getattr(link, "chained_optimizers", [link])
        ]
        main = getattr(param, "main_param", None)
        return next(
            ({"master": main} | link.optimizer.state[main] for link in links if main in link.optimizer.state),
            {},
        )

    def train_step(forward, batches, model, optimizer, *args, step=training.train_step, **kwargs):
        for name, param in model[0].named_parameters() if kwargs["iteration"] == 3 else ():
            if "momentum_buffer" in (state := state_of(optimizer, param)):
                found[digest(state["master"], state["momentum_buffer"])] = name
        return step(forward, batches, model, optimizer, *args, **kwargs)

    training.train_step = train_step
    return lambda model, optimizer: found


SWITCHES = {
    "layer-wise": (EXPERTS, "", 2),
    "layer-wise-reshardable": ("--dist-ckpt-optim-fully-reshardable", "", 1),
    "not-distributed": ("--swiglu", LAYER_WISE, 1),
    "not-distributed-torch": (f"{EXPERTS} --moe-router-skip-muon --ckpt-format torch", LAYER_WISE, 2),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_run_of_megatrons_muon_switches_over(forks, tmp_path, name):
    flags, without, size = SWITCHES[name]
    theirs, ours = (
        {"without": without, "setup": functools.partial(watch_state, s)} for s in ("megatron", "ours")
    )
    expected = save(forks, "megatron", tmp_path, flags, **theirs)
    actual = resume(forks, size, tmp_path, flags, **ours)
    saved, loaded = ({key for rank in run.extras for key in rank} for run in (expected, actual))
    assert loaded == saved and len(saved) >= 8
    assert_agree(actual, expected)
