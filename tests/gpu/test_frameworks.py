"""The frameworks' and Apex's adapters on GPUs, with the scenarios and oracles of their CPU tests."""

import copy

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.fp8.matmul import native_problem
from tests.integrations.apex import test_options as apex
from tests.integrations.frameworks import support, tiny_lm
from tests.integrations.frameworks import test_accelerate as accelerate
from tests.integrations.frameworks import test_lightning as lightning
from tests.integrations.frameworks import test_peft as lora
from tests.integrations.frameworks import test_trainer as trainer

pytestmark = pytest.mark.gpu

# How to train, how to resume, and from which checkpoint.
FRAMEWORKS = {
    "accelerate": (accelerate.train, accelerate.train_second_epoch, "0"),
    "trainer": (trainer.train, trainer.train, "checkpoint-3"),
    "lightning": (lightning.train, lightning.train, "epoch=0.ckpt"),
}
MIXED_PRECISION = {
    "accelerate-bf16": (accelerate.follow_mixed_precision, {"precision": "bf16"}),
    "accelerate-fp16": (accelerate.follow_mixed_precision, {"precision": "fp16"}),
    "trainer-bf16": (trainer.follow_with, {"arguments": {"bf16": True}, "tolerance": 2e-2}),
    "lightning-bf16": (lightning.follow_with, {"case": "bf16"}),
    "lightning-fp16": (lightning.follow_with, {"case": "fp16"}),
}
IN_FP8 = {"accelerate": accelerate, "trainer": trainer, "lightning": lightning}
APEX_OPTIONS = [
    {"contiguous_grad_buffer": True},
    {"adam_w_mode": False},
    {"overlap_param_sync": True},
    {"capturable": True},
    {"shard_grads": True},
]
ON_A_GPU = {"on": "cuda", "kernels": "auto"}


@support.launched
def follow_the_stock_run(name, folder):
    train, resume, saved = FRAMEWORKS[name]
    stock, ours = train(False, folder / "stock"), train(True, folder / "ours")
    assert {weight.device.type for weight in ours["weights"].values()} == {support.device_type()}
    support.assert_same_run(ours, stock)
    support.assert_resumes(resume, folder, saved, ours, stock)
    support.assert_same_run(train(True, folder / "sharded", options=support.GRADS), stock)


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework_follows_its_ddp_and_adamw_run_across_resumes(ranks, tmp_path, name):
    ranks.run(2, follow_the_stock_run, "nccl", name=name, folder=tmp_path)


@pytest.mark.parametrize("name", MIXED_PRECISION)
def test_mixed_precision_follows_the_stock_run(ranks, tmp_path, name):
    scenario, arguments = MIXED_PRECISION[name]
    ranks.run(2, scenario, "nccl", folder=tmp_path, **arguments)


@pytest.mark.parametrize("name", IN_FP8)
def test_an_fp8_model_learns_and_resumes_exactly(ranks, tmp_path, name):
    ranks.run(2, IN_FP8[name].learn_in_fp8, "nccl", folder=tmp_path)


@pytest.mark.parametrize("options", APEX_OPTIONS, ids="-".join)
def test_the_apex_class_follows_ddp_with_adamw(ranks, options):
    ranks.run(2, apex.follow, "nccl", options=options | ON_A_GPU)


def test_the_apex_class_keeps_only_the_remainders_of_bf16_weights(ranks):
    options = {"weights": torch.bfloat16} | apex.REMAINDERS | ON_A_GPU
    ranks.run(2, apex.follow_in_formats, "nccl", options=options, bytes_held=(4, 2, 8))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("kind", "dtype"), [("llama", torch.float32), ("gpt2", torch.bfloat16)], ids=str)
def test_lora_over_a_frozen_fp8_base_follows_lora_over_its_dense_copy(kind, dtype):
    import peft

    model = peft.get_peft_model(tiny_lm.language_model(kind, dtype), tiny_lm.lora()).cuda()
    weights = lora.fp8_weights(fd.convert_to_fp8(model, frozen=True)).values()
    assert {weight.fp8.native_matmul for weight in weights} == {not native_problem(model.device, None)}
    base = lora.stored_bytes(model)
    expected = lora.fine_tune(fd.convert_from_fp8(copy.deepcopy(model)), torch.optim.AdamW)
    losses = lora.fine_tune(model)
    assert losses == pytest.approx(expected, rel=0.05) and losses[-1] < 0.8 * losses[0]
    assert lora.bytes_per_weight(model) < 2.1

    model.merge_adapter()
    model.unmerge_adapter()
    torch.testing.assert_close(lora.stored_bytes(model), base, rtol=0, atol=0)
    with model.disable_adapter():
        assert lora.loss_of(model).item() == losses[0]
