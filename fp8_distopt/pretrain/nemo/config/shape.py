"""Reading the model's architecture and its parallel sizes."""

from dataclasses import dataclass
from typing import Any

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.nemo.config.key_reader import KeyReader

_GATED = ("geglu", "swiglu", "reglu")
ACTIVATIONS = ("gelu", "squared-relu", "approx-gelu", *_GATED, *(f"fast-{name}" for name in _GATED))


@dataclass(frozen=True)
class Rope:
    fraction: float
    base: float
    interleaved: bool
    interpolation: float | None
    llama3_scaling: bool


@dataclass(frozen=True)
class Experts:
    count: int
    options: dict[str, Any]  # for Megatron's TransformerConfig


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    ffn_width: int
    heads: int
    query_groups: int
    head_width: int
    positions: int
    position_kind: str
    rope: Rope | None
    rms_norm: bool
    zero_centered_gamma: bool
    norm_epsilon: float
    qk_norm: bool
    bias: bool
    qkv_bias: bool
    activation: str
    tanh_gelu: bool
    tied: bool
    experts: Experts | None
    vocab_multiple: int
    vocab_override: int | None

    @property
    def gated(self) -> bool:
        return self.activation.endswith("glu")


@dataclass(frozen=True)
class Parallel:
    tensor: int
    pipeline: int
    virtual: int  # model chunks on each rank
    context: int
    expert: int
    sequence: bool
    pipeline_before_data: bool

    def data(self, ranks: int) -> int:
        """Return the data-parallel size for a world size of `ranks`."""
        for name, size in (("context", self.context), ("expert", self.expert)):
            if ranks % (multiple := self.tensor * self.pipeline * size):
                sizes = f"tensor {self.tensor} x pipeline {self.pipeline}" + f" x {name} {size}" * (size > 1)
                raise ConfigError(
                    f"{ranks} rank(s) cannot hold a model that is parallel over {sizes}; "
                    f"use a multiple of {multiple} ranks, or lower model.*_parallel_size"
                )
        return ranks // (self.tensor * self.pipeline * self.context)

    def describe(self, ranks: int) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline, "context": self.context}
        parts = [f"{name} {size}" for name, size in sizes.items() if size > 1] + [f"data {self.data(ranks)}"]
        chunks = f", {self.virtual} chunks a stage" * (self.virtual > 1)
        return " x ".join(parts) + chunks + f", experts over {self.expert}" * (self.expert > 1)


def read_shape(keys: KeyReader) -> Shape:
    width, heads = keys.integer("model.hidden_size"), keys.integer("model.num_attention_heads")
    head_width = keys.integer("model.kv_channels", None)
    if head_width is None:
        _require_multiple("model.hidden_size", width, "model.num_attention_heads", heads)
    query_groups = keys.integer("model.num_query_groups", heads)
    _require_multiple("model.num_attention_heads", heads, "model.num_query_groups", query_groups)
    norm = keys.choice("model.normalization", ("layernorm", "layernorm1p", "rmsnorm"), "layernorm")
    positions = ("learned_absolute", "rope", "none")
    position_kind = keys.choice("model.position_embedding_type", positions, positions[0])
    bias = keys.flag("model.bias", True)
    return Shape(
        layers=keys.integer("model.num_layers", below=2**14),
        width=width,
        ffn_width=keys.integer("model.ffn_hidden_size", 4 * width),
        heads=heads,
        query_groups=query_groups,
        head_width=head_width or width // heads,
        positions=keys.integer("model.encoder_seq_length", 512),
        position_kind=position_kind,
        rope=_read_rope(keys, position_kind == "rope"),
        rms_norm=norm == "rmsnorm",
        zero_centered_gamma=keys.flag("model.layernorm_zero_centered_gamma") or norm == "layernorm1p",
        norm_epsilon=keys.number("model.layernorm_epsilon", 1e-5),
        qk_norm=keys.flag("model.qk_layernorm"),
        bias=bias,
        qkv_bias=keys.flag("model.qkv_bias") or bias,
        activation=keys.choice("model.activation", ACTIVATIONS, "gelu"),
        tanh_gelu=keys.flag("model.openai_gelu"),
        tied=keys.flag("model.share_embeddings_and_output_weights", True),
        experts=_read_experts(keys),
        vocab_multiple=keys.integer("model.make_vocab_size_divisible_by", 128),
        vocab_override=keys.integer("model.override_vocab_size", None),
    )


def _read_rope(keys: KeyReader, used: bool) -> Rope | None:
    if not used:
        keys.ignore("model.rotary_*", "model.seq_len_interpolation_factor")
        keys.ignore("model.scale_positional_embedding")
        return None
    return Rope(
        fraction=keys.number("model.rotary_percentage", 1.0, below=1.000001),
        base=keys.number("model.rotary_base", 10000, least=1),
        interleaved=keys.flag("model.rotary_interleaved"),
        interpolation=keys.number("model.seq_len_interpolation_factor", None, least=1e-6),
        llama3_scaling=keys.flag("model.scale_positional_embedding"),
    )


def _read_experts(keys: KeyReader) -> Experts | None:
    count = keys.integer("model.num_moe_experts", None, below=2**14)
    if count is None:
        keys.ignore("model.moe_*")
        return None
    balancing, dispatchers = ("aux_loss", "seq_aux_loss", "sinkhorn", "none"), ("allgather", "alltoall")
    balancing_key, dispatcher_key = "model.moe_router_load_balancing_type", "model.moe_token_dispatcher_type"
    options = {
        "moe_router_topk": keys.integer("model.moe_router_topk", 2, below=count + 1),
        "moe_router_load_balancing_type": keys.choice(balancing_key, balancing, "aux_loss", shapes=False),
        "moe_aux_loss_coeff": keys.number("model.moe_aux_loss_coeff", 0.0),
        "moe_z_loss_coeff": keys.number("model.moe_z_loss_coeff", None),
        "moe_input_jitter_eps": keys.number("model.moe_input_jitter_eps", None),
        "moe_router_pre_softmax": keys.flag("model.moe_router_pre_softmax"),
        "moe_token_dispatcher_type": keys.choice(dispatcher_key, dispatchers, "allgather", shapes=False),
    }
    return Experts(count, options)


def read_parallel(keys: KeyReader, shape: Shape) -> Parallel:
    tensor_key, pipeline_key = "model.tensor_model_parallel_size", "model.pipeline_model_parallel_size"
    virtual_key, expert_key = "model.virtual_pipeline_model_parallel_size", "model.expert_model_parallel_size"
    tensor, pipeline, virtual, expert = (
        keys.integer(key, 1) for key in (tensor_key, pipeline_key, virtual_key, expert_key)
    )
    context = keys.integer("model.context_parallel_size", 1)
    sequence = keys.flag("model.sequence_parallel") and tensor > 1
    if context > 1:
        keys.refuse(
            f"model.context_parallel_size={context} is not supported: it needs Transformer Engine's "
            "attention; set model.context_parallel_size=1"
        )
    if virtual > 1 and pipeline == 1:
        raise ConfigError(f"{virtual_key}={virtual} needs {pipeline_key} above 1; set {virtual_key}=null")

    stages_key = pipeline_key if virtual == 1 else f"{pipeline_key} x {virtual_key}"
    _require_multiple("model.num_layers", shape.layers, stages_key, pipeline * virtual)
    _require_multiple("model.num_attention_heads", shape.heads, tensor_key, tensor)
    _require_multiple("model.num_query_groups", shape.query_groups, tensor_key, tensor)
    _require_multiple("model.ffn_hidden_size", shape.ffn_width, tensor_key, tensor)
    _require_multiple("model.override_vocab_size", shape.vocab_override or 0, tensor_key, tensor)
    num_experts = shape.experts.count if shape.experts else 1
    _require_multiple("model.num_moe_experts", num_experts, expert_key, expert)
    if shape.experts and shape.bias:
        keys.refuse("megatron-core's own experts cannot train with biases; set model.bias=false")
    if shape.experts and tensor > 1 and not sequence:
        keys.refuse(f"experts under {tensor_key}={tensor} need model.sequence_parallel=true")
    return Parallel(
        tensor, pipeline, virtual, context, expert, sequence, keys.flag("model.use_tp_pp_dp_mapping")
    )


def linear_widths(shape: Shape, parallel: Parallel) -> dict[str, int]:
    """Return the dimensions of a layer's weights on one rank, each under the key that sets it."""
    heads, groups = shape.heads // parallel.tensor, shape.query_groups // parallel.tensor
    return {
        "model.hidden_size": shape.width,
        "model.ffn_hidden_size": shape.ffn_width // parallel.tensor,
        "model.num_attention_heads": heads * shape.head_width,
        "model.num_query_groups": (heads + 2 * groups) * shape.head_width,
    }


def parameter_count(shape: Shape, vocab_size: int) -> int:
    """Count the whole model's parameters, with a tied embedding counted once."""
    width, per_feature = shape.width, 1 if shape.rms_norm else 2  # a norm's gain, and its bias
    projected = (shape.heads + 2 * shape.query_groups) * shape.head_width
    attention = projected * (width + shape.qkv_bias) + width * (shape.heads * shape.head_width + shape.bias)
    mlp = (1 + shape.gated) * shape.ffn_width * (width + shape.bias) + width * (shape.ffn_width + shape.bias)
    if shape.experts:
        mlp = shape.experts.count * (mlp + width + shape.bias)  # includes each expert's row of the router
    norms = 2 * per_feature * (width + shape.qk_norm * shape.head_width)
    rows = vocab_size * (2 - shape.tied) + shape.positions * (shape.position_kind == "learned_absolute")
    return shape.layers * (attention + mlp + norms) + (rows + per_feature) * width


def padded_vocab_size(shape: Shape, parallel: Parallel, tokens: int) -> int:
    multiple = shape.vocab_multiple * parallel.tensor
    return shape.vocab_override or -(-tokens // multiple) * multiple


def _require_multiple(key: str, value: int, divisor_key: str, divisor: int) -> None:
    if value % divisor:
        raise ConfigError(f"{key} ({value}) must be a multiple of {divisor_key} ({divisor}); change either")
