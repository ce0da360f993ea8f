"""Megatron-LM's own `save_checkpoint` and `load_checkpoint`, with Transformer Engine's layers.

Each run evaluates and then saves after its third step, and a second run resumes from there.
"""

import functools
import os
from types import SimpleNamespace

import pytest

from tests.stack.forks import RankError
from tests.stack.loop import LOCAL_LAYERS, OVERLAP, assert_agree, pretrain

SAVED = 3
TORCH = "--ckpt-format torch"
PLAIN = "--use-distributed-optimizer"  # to leave out
GATHER = "--fp8-param-gather"
TP2 = "--tensor-model-parallel-size 2"
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
OP_FUSER = "--use-transformer-engine-op-fuser --swiglu --normalization RMSNorm --disable-bias-linear"
PRECISION_AWARE = "--use-precision-aware-optimizer"
EXPERTS = (
    "--num-experts 4 --moe-router-topk 4 --moe-router-pre-softmax --moe-grouped-gemm --disable-bias-linear "
    "--expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --swiglu"
)
HYBRID = "--num-layers 4 --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
MAMBA = f"{HYBRID} --hybrid-layer-pattern M*M- --mamba-head-dim 8 --mamba-num-groups 2 --mamba-state-dim 16"


def fp8(recipe):
    return f"--fp8-format hybrid --fp8-recipe {recipe}"


def watch_state(side):
    """Read the optimizer's state before the step after the save."""
    from megatron.training import training

    from tests.integrations.megatron import saved_state

    # Transformer Engine unpickles the state of delayed scaling only if told to trust the checkpoint.
    os.environ["NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"] = "1"
    state = {}

    def train_step(forward, batches, model, optimizer, *args, step=training.train_step, **kwargs):
        if kwargs["iteration"] == SAVED:
            named = [
                (f"{n}.{name}", p) for n, chunk in enumerate(model) for name, p in chunk.named_parameters()
            ]
            job = SimpleNamespace(side=side, optimizer=optimizer, named_parameters=lambda: named)
            state.update(saved_state.state_of(job))
        return step(forward, batches, model, optimizer, *args, **kwargs)

    training.train_step = train_step
    return lambda model, optimizer: state


def train(forks, side, flags, size=2, without=""):
    run = pretrain(forks, size, side, flags, setup=functools.partial(watch_state, side), without=without)
    losses, norms = ({i: value for i, value in values.items() if i > SAVED} for values in run[:2])
    state = {key: own for rank in run.extras for key, own in rank.items()}
    assert len(losses) == 2 and {step for _, step in state.values()} == {SAVED}
    return run._replace(losses=losses, norms=norms, extras=state)


def save(forks, side, folder, flags, **options):
    return train(forks, side, f"{flags} --train-iters 5 --save {folder} --save-interval {SAVED}", **options)


def resume(forks, side, folder, flags, **options):
    return train(forks, side, f"{flags} --train-iters 5 --load {folder} --ckpt-step {SAVED}", **options)


RESUMES = {
    "delayed": fp8("delayed"),
    "delayed-gather": f"{fp8('delayed')} {GATHER} {OVERLAP} --ckpt-fully-parallel-load",
    "delayed-gather-tp2": f"{fp8('delayed')} {GATHER} {TP2} --fp8-amax-history-len 4",
    "delayed-gather-experts-torch": f"{fp8('delayed')} {GATHER} {EXPERTS} {TORCH}",
    "delayed-op-fuser": f"{fp8('delayed')} {GATHER} {OP_FUSER}",
    "tensorwise": fp8("tensorwise"),
    "tensorwise-gather": f"{fp8('tensorwise')} {GATHER} {MAMBA}",
    "blockwise": fp8("blockwise"),
    "blockwise-gather": f"{fp8('blockwise')} {GATHER} --swiglu",
    "mxfp8": fp8("mxfp8"),
    "mxfp8-gather": f"{fp8('mxfp8')} {GATHER} {OVERLAP} --reuse-grad-buf-for-mxfp8-param-ag",
}


@pytest.mark.parametrize("name", RESUMES)
def test_a_run_resumes_bit_for_bit(forks, tmp_path, name):
    expected = save(forks, "ours", tmp_path, RESUMES[name])
    assert resume(forks, "ours", tmp_path, RESUMES[name]) == expected


def test_the_torch_format_resumes_without_the_distributed_optimizer(forks, tmp_path):
    flags = f"{TORCH} {fp8('delayed')}"
    expected = save(forks, "ours", tmp_path, flags, without=PLAIN)
    assert resume(forks, "ours", tmp_path, flags, without=PLAIN) == expected
    assert resume(forks, "ours", tmp_path, flags) == expected
    assert resume(forks, "megatron", tmp_path, flags, without=PLAIN).extras == expected.extras


# The flags, the base flags to leave out, and the number of ranks that load. Two ranks save.
SWITCHES = {
    "default-flags": ("", "", 1),
    "experts": (f"{EXPERTS} {OVERLAP} --ddp-bucket-size 20000 --ckpt-fully-parallel-load", "", 2),
    "interleaved": (f"{INTERLEAVED} {OVERLAP} --overlap-param-gather-with-optimizer-step {TORCH}", "", 2),
    "precision-aware": (PRECISION_AWARE, "", 2),
    "precision-aware-reshardable": (f"{PRECISION_AWARE} --dist-ckpt-optim-fully-reshardable", "", 2),
    "precision-aware-torch": (f"{PRECISION_AWARE} {TORCH} {MAMBA}", "", 2),
    "not-distributed": ("--swiglu", PLAIN, 2),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_run_of_megatrons_optimizer_switches_over(forks, tmp_path, name):
    flags, without, size = SWITCHES[name]
    expected = save(forks, "megatron", tmp_path, flags, without=without)
    actual = resume(forks, "ours", tmp_path, flags, without=without, size=size)
    assert actual.extras == expected.extras
    assert_agree(actual, expected)


def test_fp8_parameters_switch_over(forks, tmp_path):
    flags = fp8("tensorwise")
    expected = save(forks, "megatron", tmp_path / "fp8", f"{flags} {GATHER}")
    assert resume(forks, "ours", tmp_path / "fp8", f"{flags} {GATHER}").extras == expected.extras
    with pytest.raises(RankError, match=r"--fp8-param-gather.*mixed_precision\.fp8_param_gather"):
        resume(forks, "ours", tmp_path / "fp8", flags)
    expected = save(forks, "megatron", tmp_path / "bf16", fp8("delayed"))
    assert resume(forks, "ours", tmp_path / "bf16", f"{fp8('delayed')} {GATHER}").extras == expected.extras


def test_megatron_resumes_our_torch_format(forks, tmp_path):
    flags = f"{TORCH} {EXPERTS} {OVERLAP} --ddp-bucket-size 20000"
    expected = save(forks, "ours", tmp_path, flags)
    actual = resume(forks, "megatron", tmp_path, flags)
    assert actual.extras == expected.extras
    assert_agree(actual, expected)


def test_another_order_of_parameters_is_refused(forks, tmp_path):
    """Both layer specs load the same weights, and fill a buffer of one size."""
    save(forks, "megatron", tmp_path, LOCAL_LAYERS)
    with pytest.raises(RankError, match="does not fit this job"):
        resume(forks, "ours", tmp_path, "--dist-ckpt-strictness log_all")


def test_a_gpt_checkpoint_loads_into_a_hybrid_model(forks, tmp_path):
    """Megatron-LM rewrites the keys and the shapes of the state that the optimizer asks for."""
    expected = save(forks, "ours", tmp_path, "")
    actual = resume(forks, "ours", tmp_path, f"{HYBRID} --hybrid-layer-pattern *-*-")
    assert sorted(actual.extras.values()) == sorted(expected.extras.values())
    assert_agree(actual, expected)
    grown = resume(forks, "ours", tmp_path, f"{MAMBA} --num-layers 5 --hybrid-layer-pattern *-M*-")
    added = set(grown.extras.values()) - set(expected.extras.values())
    assert len(added) == len(grown.extras) - len(expected.extras) > 0
    assert grown.losses[4] != expected.losses[4]  # as it would be if the new layer had been zeroed
