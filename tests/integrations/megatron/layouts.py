"""The parallel layouts under test. Sorted by rank count, so that the pool regroups seldom."""

from typing import NamedTuple


class Layout(NamedTuple):
    ranks: int
    parallel: dict
    model: dict


SEQUENCE = {"sequence_parallel": True, "qk_layernorm": True}
EXPERTS = {
    "num_moe_experts": 4,
    "moe_token_dispatcher_type": "alltoall",
    "moe_aux_loss_coeff": 0.01,
    "add_bias_linear": False,
}
GROUPED_EXPERTS = EXPERTS | {"moe_grouped_gemm": True}
DELAYED_WGRAD = {"overlap_moe_expert_parallel_comm": True, "delay_wgrad_compute": True}

LAYOUTS = {
    "dp2": Layout(2, {}, {}),
    "tp2": Layout(2, {"tp": 2}, {}),
    "tp2-sequence": Layout(2, {"tp": 2}, SEQUENCE),
    "pp2": Layout(2, {"pp": 2}, {}),
    "pp2-interleaved": Layout(2, {"pp": 2, "vp": 2}, {}),
    "experts-ep2": Layout(2, {"ep": 2}, EXPERTS),
    "experts-ep2-dp4": Layout(4, {"ep": 2}, EXPERTS),
    "experts-ep2-tp2": Layout(4, {"ep": 2, "tp": 2, "etp": 1}, EXPERTS | {"sequence_parallel": True}),
    "tp2-pp2-dp2": Layout(8, {"tp": 2, "pp": 2}, SEQUENCE),
}
BEYOND_TWO_RANKS = [name for name, layout in LAYOUTS.items() if layout.ranks > 2]


def largest_gaps(actual, expected):
    """Return the largest relative differences in loss and in gradient norm, between two lists of steps."""
    assert [step[1] for step in actual] == [step[1] for step in expected]
    pairs = list(zip(actual, expected, strict=True))
    return tuple(max(abs(a[i] / b[i] - 1) for a, b in pairs if b[i] is not None) for i in (0, 2))


def te_layers(recipe, **model):
    """Return a job's options for Transformer Engine's layers, with FP8 weights unless `recipe` is None."""
    fp8 = {"fp8": "hybrid", "fp8_recipe": recipe, "fp8_param": True} if recipe else {}
    shape = {"hidden_size": 64, "ffn_hidden_size": 128, "gradient_accumulation_fusion": True}
    return {"te": True, "positions": "rope", "model": shape | fp8 | model}
