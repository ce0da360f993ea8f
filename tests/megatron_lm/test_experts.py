"""Delayed weight gradients and the other norms, in Megatron-LM's own loop, beside Megatron's optimizer."""

import logging

import pytest
import torch

from tests.stack.loop import OVERLAP, assert_agree, pretrain

# Each token goes to all experts, so that a rounding difference cannot reroute one.
EXPERTS = """--num-experts 4 --moe-router-topk 4 --moe-router-pre-softmax --moe-grouped-gemm
    --disable-bias-linear --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"""
DELAYED = f"{EXPERTS} --overlap-moe-expert-parallel-comm --delay-wgrad-compute"
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
MODELS = {
    "delayed": f"{DELAYED} --global-batch-size 16",
    "delayed, interleaved": f"{DELAYED} {INTERLEAVED} --global-batch-size 16",
    "delayed, with MTP": f"{DELAYED} --mtp-num-layers 1 --global-batch-size 16",
    "delayed, without fusion": f"{DELAYED} --no-gradient-accumulation-fusion --global-batch-size 16",
    "overlapped with the dispatch": f"{EXPERTS} --overlap-dispatch-backward-with-experts-wgrad",
}


@pytest.mark.parametrize("name", MODELS)
def test_grouped_experts_with_delayed_weight_gradients_follow_megatron(forks, name):
    expected = pretrain(forks, 4, "megatron", MODELS[name])
    assert expected.losses[6] < 0.7 * expected.losses[1]
    assert_agree(pretrain(forks, 4, "ours", f"{MODELS[name]} {OVERLAP}"), expected)


def noting_the_mtp_state():
    """Adam's steps hardly depend on a clip factor, but its first moment does."""

    def finish(chunks, optimizer):
        named = [(name, param) for chunk in chunks for name, param in chunk.named_parameters()]
        if hasattr(optimizer, "full_state"):
            moments = {name: optimizer.full_state(param)["exp_avg"] for name, param in named}
        else:
            state = optimizer.chained_optimizers[0].optimizer.state
            moments = {name: state[param.main_param]["exp_avg"] for name, param in named}
        sizes = {name: moment.norm().item() for name, moment in moments.items() if "proj.weight" in name}
        return sizes, {name: float(norm) for name, norm in optimizer.grad_norms_by_group.items()}

    return finish


@pytest.mark.parametrize("stages", [1, 2])
def test_detached_mtp_heads_are_clipped_by_a_norm_of_their_own(forks, stages):
    flags = f"--mtp-num-layers 1 --mtp-detach-heads --clip-grad 0.05 --pipeline-model-parallel-size {stages}"
    ours, expected = (
        pretrain(forks, stages, side, flags, setup=noting_the_mtp_state) for side in ("ours", "megatron")
    )
    assert_agree(ours, expected)
    assert any("mtp" in name for name in ours.extras[-1][0])
    assert 0.05 < expected.extras[-1][1]["mtp"] < expected.norms[6] / 2
    for (sizes, norms), (expected_sizes, expected_norms) in zip(ours.extras, expected.extras, strict=True):
        assert sizes == pytest.approx(expected_sizes, rel=1e-2)
        assert norms == pytest.approx(expected_norms, rel=1e-2)


def with_a_spike_on_the_last_rank():
    """Megatron learns the usual size from its first hundred buckets."""
    from megatron.core import rerun_state_machine
    from megatron.training import get_args

    from tests.stack import pretrain

    messages, loss_of, calls = [], pretrain._loss, []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger(rerun_state_machine.__name__).addHandler(handler)

    def loss(losses):
        total, *rest = loss_of(losses)
        calls.extend([None] * torch.is_grad_enabled())
        is_spike = len(calls) == 38 * 2 and get_args().rank == get_args().world_size - 1
        return total * (1000 if is_spike else 1), *rest

    pretrain._loss = loss
    return lambda chunks, optimizer: [text for text in messages if "large" in text]


@pytest.mark.parametrize("size", [1, 2])
def test_large_gradients_are_reported_on_the_rank_that_made_them(forks, size):
    flags = f"""--check-for-large-grads --rerun-mode disabled --train-iters 40 --global-batch-size {4 * size}
        --eval-interval 100 --num-layers 1 --ddp-bucket-size 8000 {OVERLAP}"""
    for side in ("megatron", "ours"):
        *quiet, spiking = pretrain(forks, size, side, flags, setup=with_a_spike_on_the_last_rank).extras
        assert spiking and not any(quiet), side
