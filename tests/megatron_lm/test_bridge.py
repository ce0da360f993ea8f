"""Megatron-Bridge's own `pretrain()` under both optimizers, and the count of its accepted recipes."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.stack.forks import ForkServer, RankError
from tests.stack.loop import Imported, Run, assert_agree

MANUAL = Path(__file__).parents[2] / "docs" / "megatron.md"
OVERLAP = {"ddp.overlap_grad_reduce": True, "ddp.overlap_param_gather": True}
FP8 = "bf16_with_fp8_current_scaling_mixed"
# The name of a precision recipe, the settings of both runs, and more for this optimizer's run.
RUNS = {
    "bf16": (
        "bf16_mixed",
        {"model.qk_layernorm": True, "optimizer.apply_wd_to_qk_layernorm": True, "optimizer.adam_eps": 1e-6},
        # Logging the weights' norm would wait for all gathers.
        OVERLAP
        | {"ddp.bucket_size": 20_000, "ddp.average_in_collective": True, "logger.log_params_norm": False},
    ),
    "unsharded": (
        "bf16_mixed",
        {
            "ddp.use_distributed_optimizer": False,
            "optimizer.use_distributed_optimizer": False,
            "ddp.overlap_param_gather": False,
        },
        {},
    ),
    "unused-settings": (
        "bf16_mixed",
        {},
        {
            "ddp.data_parallel_sharding_strategy": "optim_grads_params",
            "ddp.fsdp_double_buffer": True,
            "optimizer.optimizer_offload_fraction": 0.5,
        },
    ),
    "precision-aware": (
        "bf16_mixed",
        {"mixed_precision.grad_reduce_in_fp32": False},
        {
            "optimizer.use_precision_aware_optimizer": True,
            "optimizer.main_grads_dtype": torch.bfloat16,
            "optimizer.main_params_dtype": torch.float16,
            "optimizer.exp_avg_dtype": torch.bfloat16,
            "optimizer.exp_avg_sq_dtype": torch.bfloat16,
        },
    ),
    "muon": (
        "bf16_mixed",
        {
            "optimizer.optimizer": "muon",
            "optimizer.use_distributed_optimizer": False,
            "optimizer.muon_nesterov": True,
            "optimizer.muon_scale_mode": "unit_rms_norm",
            "optimizer.muon_extra_scale_factor": 0.2,
            "optimizer.muon_fp32_matmul_prec": "highest",
            "ddp.use_distributed_optimizer": False,
            "ddp.overlap_param_gather": False,
        },
        OVERLAP | {"optimizer.optimizer": "dist_muon"},  # Megatron's own needs gathers that gloo lacks
    ),
    "fp8": (FP8, {}, OVERLAP),
    "fp8-no-transposes": (FP8, {"model.disable_parameter_transpose_cache": True}, OVERLAP),
    "mxfp8": ("bf16_with_mxfp8_mixed", {}, OVERLAP),
}
# Other test files train with these. The first three run only on a stand-in for the GPU.
ON_A_STAND_IN = {"cuda_graph_impl", "fp4_param_gather", "nccl_ub"}
TRAINED_ELSEWHERE = ON_A_STAND_IN | {"delay_wgrad_compute", "check_for_large_grads"}


@pytest.fixture(scope="module")
def bridge():
    with ForkServer(bridge=True) as server:
        yield server


def pretrain(bridge, side, precision, changes, lora=False):
    job = {"side": side, "precision": precision, "changes": changes, "lora": lora}
    losses, norms, waited = bridge.run(2, Imported("tests.stack.bridge_pretrain:run"), **job)[0]
    return Run(losses, norms, [], waited)


@pytest.mark.parametrize("name", RUNS)
def test_losses_follow_megatrons_optimizer(bridge, name):
    precision, shared, only_ours = RUNS[name]
    expected = pretrain(bridge, "megatron", precision, shared)
    assert expected.losses[6] < 0.95 * expected.losses[1]
    actual = pretrain(bridge, "ours", precision, shared | only_ours)
    assert_agree(actual, expected)
    if "ddp.bucket_size" in only_ours:  # each layer then has its own gathers to wait for
        assert actual.extras == [True, True]


def test_a_run_resumes_and_its_checkpoint_is_fine_tuned_with_lora(bridge, tmp_path):
    saving = {"checkpoint.save": str(tmp_path), "checkpoint.save_interval": 3}
    whole = pretrain(bridge, "ours", "bf16_mixed", saving)
    resumed = pretrain(
        bridge, "ours", "bf16_mixed", {"checkpoint.load": str(tmp_path), "checkpoint.ckpt_step": 3}
    )
    assert resumed.losses == {step: whole.losses[step] for step in (4, 5, 6)}
    tuning = "bf16_mixed", {"checkpoint.pretrained_checkpoint": str(tmp_path)}, True
    assert_agree(pretrain(bridge, "ours", *tuning), pretrain(bridge, "megatron", *tuning))


def test_a_refusal_names_the_recipes_field(bridge):
    with pytest.raises(RankError, match=r"in Megatron-Bridge, optimizer\.decoupled_weight_decay"):
        pretrain(bridge, "ours", "bf16_mixed", {"optimizer.decoupled_weight_decay": False})


@pytest.mark.parametrize(
    ("row", "package", "total", "unbuilt", "least"),
    [("Performance", "perf_recipes", 435, 5, 405), ("Library", "recipes", 288, 9, 284)],
)
def test_the_manual_counts_the_accepted_recipes(bridge, row, package, total, unbuilt, least):
    ((recipes, not_built),) = bridge.run(1, Imported("tests.stack.bridge_recipes:survey"), package=package)
    assert (len(recipes), len(not_built)) == (total, unbuilt)
    accepted = [used for refused, used in recipes.values() if not refused]
    reasons = Counter(field for refused, _ in recipes.values() for field in refused)
    on_a_stand_in = sum(bool(used & ON_A_STAND_IN) for used in accepted)
    print(
        f"{row}: {len(accepted)} of {total} accepted, {on_a_stand_in} on a stand-in; refused: {dict(reasons)}"
    )
    assert len(accepted) >= least and set(reasons) <= {"use_megatron_fsdp"}

    runs = [(precision, shared | only_ours) for precision, shared, only_ours in RUNS.values()]
    (trained,) = bridge.run(1, Imported("tests.stack.bridge_recipes:settings_of_runs"), runs=runs)
    assert set().union(*accepted) <= trained | TRAINED_ELSEWHERE

    stated = re.search(rf"^\| {row} .*", MANUAL.read_text(), re.MULTILINE)[0]
    counts = [total, len(accepted), on_a_stand_in, reasons["use_megatron_fsdp"]]
    assert [int(cell) for cell in stated.split("|")[2:-1]] == counts
