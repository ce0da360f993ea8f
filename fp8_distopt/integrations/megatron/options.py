"""Checks and translates Megatron's settings. Each is honored, has no effect on results, or is rejected."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig

from fp8_distopt.errors import ConfigError
from fp8_distopt.precision import Precision
from fp8_distopt.recipes import E4M3, E5M2, RECIPES, DelayedScaling, Recipe
from fp8_distopt.runtime import devices

# Patterns of the fields that may have any value. docs/megatron.md says what each does here.
_ACCEPTED_OPTIMIZER_FIELDS = """
    optimizer_cuda_graph
    lr min_lr decoupled_lr decoupled_min_lr weight_decay apply_wd_to_qk_layernorm adam_* clip_grad
    grad_norm_skip_threshold log_num_zeros_in_grad fp16 bf16 params_dtype *loss_scale* hysteresis
    use_precision_aware_optimizer store_param_remainders main_grads_dtype main_params_dtype exp_avg*_dtype
    use_distributed_optimizer overlap_param_gather* timers barrier_with_L1_time config_logger_dir
    fp8_recipe reuse_grad_buf_for_mxfp8_param_ag sgd_* muon_* adaptive_muon_* lion_* soap_*
    rmsnorm_weight_decay_mult layer_wise_param_layout
    optimizer_offload_fraction use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d pin_cpu_*
"""
_ACCEPTED_DDP_FIELDS = """
    delay_wgrad_compute check_for_large_grads
    grad_reduce_in_fp32 param_name_patterns_for_fp32_local_accumulation overlap_grad_reduce
    overlap_param_gather align_param_gather use_distributed_optimizer num_distributed_optimizer_instances
    check_for_nan_in_grad bucket_size num_buckets pad_buckets_for_high_nccl_busbw average_in_collective
    reduce_scatter_with_fp32_accumulation fp8_param_gather reuse_grad_buf_for_mxfp8_param_ag
    *_sharding_strategy gradient_reduce_div_fusion suggested_communication_unit_size preserve_fp32_weights
    keep_fp8_transpose_cache disable_symmetric_registration fsdp_* megatron_fsdp_* hfsdp_*
    expert_num_distributed_optimizer_instances _*
"""
_NO_FSDP = "weights are replicated here, and shard_grads=True shards the gradients"
_ACROSS_STAGES = "only word embeddings can be shared between pipeline stages"
_REASONS = {
    "optimizer": "this optimizer is Adam",
    "decoupled_weight_decay": "weight decay is AdamW's",
    "optimizer_cpu_offload": "the state stays on the device, and precision='compact' shrinks it",
    "use_layer_wise_distributed_optimizer": "the state is sharded by bucket",
    "fp4_param_gather": "there are no FP4 weights",
    "nccl_ub": "the buckets are not registered with NCCL",
    "use_megatron_fsdp": _NO_FSDP,
    "use_custom_fsdp": _NO_FSDP,
}
# Fields of the model config, each with its only supported value and the reason.
_MODEL_FIELDS: dict[str, tuple[Any, str]] = {
    "gtp_weight_remat_size": (1, "weights cannot be sharded"),
    "expert_gtp_weight_remat_size": (1, "weights cannot be sharded"),
    "has_cond_embedder": (False, _ACROSS_STAGES),
    "flextron": (False, _ACROSS_STAGES),
}
_INTERLEAVED_ON_CPU_FIELDS: dict[str, tuple[Any, str]] = {
    "batch_p2p_comm": (False, "gloo pairs an interleaved pipeline's batched sends wrongly"),
}
_FP8_FIELDS: dict[str, tuple[Any, str]] = {
    "fp8_wgrad": (True, "all three matmuls of an FP8 layer take FP8 operands"),
    "fp8_dot_product_attention": (False, "FP8 attention needs Transformer Engine's layers"),
    "fp8_multi_head_attention": (False, "FP8 attention needs Transformer Engine's layers"),
    "fp8_output_proj": (False, "the output layer keeps its dtype"),
}
_RECIPE_NAMES = {"tensorwise": "current", "delayed": "delayed", "blockwise": "blockwise", "mxfp8": "mxfp8"}
# Megatron scales its FP16 and 8-bit state. These formats have the same size.
_MOMENTS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "bf16", torch.uint8: "int8"}
_MASTERS = {torch.float32: "fp32", torch.float16: "int16"}


def check_optimizer_config(config: Any) -> None:
    _require_defaults(config, OptimizerConfig, _ACCEPTED_OPTIMIZER_FIELDS)
    if config.lr is None:
        raise ConfigError("OptimizerConfig.lr is None. Set the peak learning rate.")


def check_ddp_config(ddp_config: Any) -> None:
    _require_defaults(ddp_config, DistributedDataParallelConfig, _ACCEPTED_DDP_FIELDS)


def check_model_config(config: Any) -> None:
    _require_values(config, _MODEL_FIELDS)
    if config.virtual_pipeline_model_parallel_size and not devices.device_count("cuda"):
        _require_values(config, _INTERLEAVED_ON_CPU_FIELDS)


def recipe_of(config: Any) -> Recipe:
    """Return the FP8 recipe that a model config's `fp8*` settings describe."""
    _require_values(config, _FP8_FIELDS)
    name = _choose("fp8_recipe", getattr(config.fp8_recipe, "value", config.fp8_recipe), _RECIPE_NAMES)
    gradient = _choose("fp8", config.fp8, {"e4m3": E4M3, "hybrid": E5M2})
    if name != "delayed":
        return dataclasses.replace(RECIPES[name], gradient=gradient)
    return DelayedScaling(
        gradient=gradient,
        history=config.fp8_amax_history_len,
        margin=config.fp8_margin,
        algorithm=config.fp8_amax_compute_algo,
    )


def precision_of(config: Any, ddp_config: Any, name: str, dtype: torch.dtype, tied: bool) -> Precision:
    """Return the precision that Megatron's settings select for one parameter."""
    wire = "fp32" if ddp_config.grad_reduce_in_fp32 or dtype != torch.bfloat16 else "bf16"
    patterns = getattr(ddp_config, "param_name_patterns_for_fp32_local_accumulation", ())
    # The copies of a tied parameter have different names, and must have one format.
    grad = "fp32" if any(tied or pattern == "all" or fnmatch(name, pattern) for pattern in patterns) else wire
    if not config.use_precision_aware_optimizer:
        return Precision(grad, wire)
    master = _choose("main_params_dtype", config.main_params_dtype, _MASTERS)
    return Precision(
        grad,
        wire,
        "remainder" if master == "fp32" and config.store_param_remainders else master,
        _choose("exp_avg_dtype", config.exp_avg_dtype, _MOMENTS),
        _choose("exp_avg_sq_dtype", config.exp_avg_sq_dtype, _MOMENTS),
    )


def _choose(name: str, value: Any, choices: Mapping[Any, Any]) -> Any:
    if value not in choices:
        raise ConfigError(f"{name}={value!r} is not supported. Choose from: {', '.join(map(str, choices))}.")
    return choices[value]


def _require_defaults(config: Any, config_class: type, free: str) -> None:
    """Require the default in each field that `free` does not match, including those of later releases."""
    if not isinstance(config, config_class):
        raise ConfigError(f"Expected Megatron's {config_class.__name__}, not a {type(config).__name__}.")
    rules = {
        field.name: (
            field.default_factory() if callable(field.default_factory) else field.default,
            _REASONS.get(field.name, "fp8_distopt does not know this setting"),
        )
        for field in dataclasses.fields(config_class)
        if not any(fnmatch(field.name, pattern) for pattern in free.split())
    }
    _require_values(config, rules)


def _require_values(config: Any, rules: Mapping[str, tuple[Any, str]]) -> None:
    for name, (required, reason) in rules.items():
        if (value := getattr(config, name, required)) != required:
            setting = f"{type(config).__name__}.{name}={value!r}"
            raise ConfigError(f"{setting} is not supported: {reason}. Set it to {required!r}.")
