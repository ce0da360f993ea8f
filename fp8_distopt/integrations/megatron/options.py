"""Checks and translates Megatron's settings. Each is honored, has no effect on results, or is rejected."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping
from fnmatch import fnmatch
from numbers import Real
from typing import Any, NamedTuple

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig

from fp8_distopt.errors import ConfigError
from fp8_distopt.integrations.megatron.muon_settings import CHOICES, NAMES, MuonSettings
from fp8_distopt.optim.rules.muon import MAX_STEPS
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
    fp8_recipe reuse_grad_buf_for_mxfp8_param_ag sgd_* adaptive_muon_* lion_* soap_*
    muon_use_nesterov muon_use_syrk muon_ns_batch_size muon_concurrent_groups
    rmsnorm_weight_decay_mult layer_wise_param_layout
    optimizer_offload_fraction use_torch_optimizer_for_cpu_offload overlap_cpu_optimizer_d2h_h2d pin_cpu_*
"""
_ACCEPTED_DDP_FIELDS = """
    delay_wgrad_compute check_for_large_grads
    grad_reduce_in_fp32 param_name_patterns_for_fp32_local_accumulation overlap_grad_reduce
    overlap_param_gather align_param_gather use_distributed_optimizer num_distributed_optimizer_instances
    check_for_nan_in_grad bucket_size num_buckets pad_buckets_for_high_nccl_busbw average_in_collective
    reduce_scatter_with_fp32_accumulation fp[48]_param_gather reuse_grad_buf_for_mxfp8_param_ag
    *_sharding_strategy gradient_reduce_div_fusion suggested_communication_unit_size preserve_fp32_weights
    keep_fp8_transpose_cache nccl_ub disable_symmetric_registration fsdp_* megatron_fsdp_* hfsdp_*
    expert_num_distributed_optimizer_instances overlap_outer_communication gtp_* _*
"""


class _Required(NamedTuple):
    """A field's only supported value, the reason, and how to get that value from Megatron-LM's flags."""

    value: Any
    reason: str
    flags: str = ""


_NO_FSDP = "weights are replicated here, and shard_grads=True shards the gradients"
_NO_WEIGHT_SHARDS = "weights cannot be sharded"
_ACROSS_STAGES = "only word embeddings can be shared between pipeline stages"
_NO_FP8_ATTENTION = "FP8 attention needs Transformer Engine's layers"
_OPTIMIZER_FIELDS = {
    "decoupled_weight_decay": _Required(True, "weight decay is AdamW's"),
    "optimizer_cpu_offload": _Required(
        False,
        "the state stays on the device, and precision='compact' shrinks it",
        "remove --optimizer-cpu-offload",
    ),
    "embedding_min_norm": _Required(None, "the step does not rescale rows", "remove --embedding-min-norm"),
    "dsa_indexer_clip_grad": _Required(None, "the indexer is clipped with the rest of the model"),
}
_FIELDS_WITHOUT_MUON = {
    "optimizer": _Required(
        "adam", "only Adam and Muon ('muon', 'dist_muon') are built in", "pass --optimizer adam or muon"
    ),
    "use_layer_wise_distributed_optimizer": _Required(
        False, "only Muon's state is sharded by layer", "pass --use-distributed-optimizer"
    ),
}
_DDP_FIELDS = {
    "use_megatron_fsdp": _Required(False, _NO_FSDP, "remove --use-megatron-fsdp"),
    "use_custom_fsdp": _Required(False, _NO_FSDP, "remove --use-megatron-fsdp"),
    "grad_buffer_offload": _Required(False, "buckets never move, and shard_grads=True shrinks them"),
}
_MODEL_FIELDS = {
    "gtp_weight_remat_size": _Required(1, _NO_WEIGHT_SHARDS, "remove --tensor-parallel-num-weight-shards"),
    "expert_gtp_weight_remat_size": _Required(
        1, _NO_WEIGHT_SHARDS, "remove --expert-tensor-parallel-num-weight-shards"
    ),
    "has_cond_embedder": _Required(False, _ACROSS_STAGES),
    "flextron": _Required(False, _ACROSS_STAGES),
}
_INTERLEAVED_ON_CPU_FIELDS = {
    "batch_p2p_comm": _Required(
        False,
        "gloo pairs an interleaved pipeline's batched sends wrongly",
        "remove --no-overlap-p2p-communication",
    ),
}
_FP8_FIELDS = {
    "fp8_wgrad": _Required(
        True, "all three matmuls of an FP8 layer take FP8 operands", "remove --no-fp8-wgrad"
    ),
    "fp8_dot_product_attention": _Required(False, _NO_FP8_ATTENTION),
    "fp8_multi_head_attention": _Required(False, _NO_FP8_ATTENTION),
    "fp8_output_proj": _Required(False, "the output layer keeps its dtype", "remove --fp8-output-proj"),
}
# A Bridge recipe has some settings in two places, and copies them from the one named here.
_BRIDGE_FIELDS = {
    "use_megatron_fsdp": "dist.use_megatron_fsdp and ddp.use_megatron_fsdp",
    "batch_p2p_comm": "comm_overlap.batch_p2p_comm",
    "fp8_wgrad": "mixed_precision.fp8_wgrad",
    "fp8_dot_product_attention": "mixed_precision.fp8_dot_product_attention",
    "fp8_multi_head_attention": "mixed_precision.fp8_multi_head_attention",
}
_RECIPE_NAMES = {"tensorwise": "current", "delayed": "delayed", "blockwise": "blockwise", "mxfp8": "mxfp8"}
# Megatron scales its FP16 and 8-bit state. These formats have the same size.
_MOMENTS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "bf16", torch.uint8: "int8"}
_MASTERS = {torch.float32: "fp32", torch.float16: "int16"}


def check_optimizer_config(config: Any) -> None:
    _require_class(config, OptimizerConfig)
    muon = muon_settings(config)
    _require_values(
        config, "optimizer", _OPTIMIZER_FIELDS if muon else _FIELDS_WITHOUT_MUON | _OPTIMIZER_FIELDS
    )
    known = [*_ACCEPTED_OPTIMIZER_FIELDS.split(), *_OPTIMIZER_FIELDS, *_FIELDS_WITHOUT_MUON]
    known += [f"muon_{name}" for name in vars(muon)] if muon else ["muon_*"]
    _warn_of_unknown_fields(config, OptimizerConfig, known)
    if config.lr is None:
        raise ConfigError("OptimizerConfig.lr is None. Set the peak learning rate (--lr, optimizer.lr).")


def muon_settings(config: Any) -> MuonSettings | None:
    """Return the `muon_*` settings of an `OptimizerConfig`, or None if it selects another optimizer."""
    if config.optimizer not in NAMES:
        return None
    defaults = MuonSettings(nesterov=getattr(config, "muon_use_nesterov", False))  # its name in 0.16
    muon = MuonSettings(**{name: getattr(config, f"muon_{name}", v) for name, v in vars(defaults).items()})
    for name, choices in CHOICES.items():
        _choose(f"muon_{name}", getattr(muon, name), dict.fromkeys(choices))
    for name, kind, least, below in (
        ("momentum", Real, 0, 1),
        ("extra_scale_factor", Real, 0, math.inf),
        ("num_ns_steps", int, 1, MAX_STEPS + 1),
    ):
        if not isinstance(value := getattr(muon, name), kind) or not least <= float(value) < below:
            number = "whole number" if kind is int else "number"
            raise ConfigError(
                f"{_named(f'muon_{name}', value)} is invalid. Pass a {number} in [{least}, {below})."
            )
    for name in ("split_qkv_per_head", "split_mla_qkv"):
        if getattr(muon, name) and not muon.split_qkv:
            raise ConfigError(
                f"{_named(f'muon_{name}', True)} needs muon_split_qkv. Remove --muon-no-split-qkv, or turn "
                "on optimizer.muon_split_qkv."
            )
    return muon


def check_ddp_config(ddp_config: Any) -> None:
    _require_class(ddp_config, DistributedDataParallelConfig)
    rules = dict(_DDP_FIELDS)
    if getattr(ddp_config, "expert_num_distributed_optimizer_instances", None) is not None:
        rules["expert_num_distributed_optimizer_instances"] = _Required(
            ddp_config.num_distributed_optimizer_instances,
            "only Megatron's FSDP gives the experts their own number of instances",
            "remove --expert-num-distributed-optimizer-instances",
        )
    _require_values(ddp_config, "ddp", rules)
    _warn_of_unknown_fields(
        ddp_config, DistributedDataParallelConfig, [*_ACCEPTED_DDP_FIELDS.split(), *rules]
    )


def check_model_config(config: Any) -> None:
    _require_values(config, "model", _MODEL_FIELDS)
    if config.virtual_pipeline_model_parallel_size and not devices.device_count("cuda"):
        _require_values(config, "model", _INTERLEAVED_ON_CPU_FIELDS)


def recipe_of(config: Any) -> Recipe:
    """Return the FP8 recipe that a model config's `fp8*` settings describe."""
    _require_values(config, "model", _FP8_FIELDS)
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
        raise ConfigError(
            f"{_named(name, value)} is not supported. Choose from: {', '.join(map(str, choices))}."
        )
    return choices[value]


def _named(name: str, value: Any) -> str:
    flag = "--fp8-format" if name == "fp8" else f"--{name.replace('_', '-')}"
    section = "mixed_precision" if name.startswith("fp8") else "optimizer"
    return f"{name}={value!r} ({flag}, or {section}.{name} in Megatron-Bridge)"


def _require_class(config: Any, config_class: type) -> None:
    if not isinstance(config, config_class):
        raise ConfigError(f"Expected Megatron's {config_class.__name__}, not a {type(config).__name__}.")


def _require_values(config: Any, bridge_section: str, rules: Mapping[str, _Required]) -> None:
    """Raise one error, with a line for each field that breaks its rule."""
    problems = []
    for name, rule in rules.items():
        if (value := getattr(config, name, rule.value)) != rule.value:
            in_bridge = _BRIDGE_FIELDS.get(name, f"{bridge_section}.{name}")
            problems.append(
                f"{type(config).__name__}.{name}={value!r} is not supported: {rule.reason}. "
                f"Set it to {rule.value!r} (in Megatron-Bridge, {in_bridge})."
                + (f" In Megatron-LM, {rule.flags}." if rule.flags else "")
            )
    if problems:
        raise ConfigError("\n".join(problems))


def _warn_of_unknown_fields(config: Any, config_class: type, known: list[str]) -> None:
    """A later release's field is no error, because Megatron fills in some fields itself."""
    for field in dataclasses.fields(config_class):
        if any(fnmatch(field.name, pattern) for pattern in known):
            continue
        default = field.default_factory() if callable(field.default_factory) else field.default
        if (value := getattr(config, field.name, default)) != default:
            warnings.warn(
                f"fp8_distopt does not know {config_class.__name__}.{field.name}={value!r}, and ignores it. "
                "If you rely on that setting, upgrade fp8-distopt or use Megatron's own optimizer.",
                stacklevel=1,
            )
