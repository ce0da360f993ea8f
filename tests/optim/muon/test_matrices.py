"""What counts as a matrix: stacked experts, kernels and the parts of fused weights, alone and in batches."""

from unittest import mock

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.rules import matrix_batches
from fp8_distopt.optim.rules.muon import DEFAULT_COEFFICIENTS
from fp8_distopt.optim.rules.newton_schulz import orthogonalize
from tests.optim.muon.oracle import SETTINGS, exact_iteration, exactly
from tests.oracle import rank, rank_count

# For each parameter: its shape, its group's keys, and how to cut it into the matrices that torch can take.
CASES = {
    "experts": ((7, 16, 48), {}, list),
    "odd_experts": ((3, 5, 9), {}, list),
    "stacked_twice": ((2, 3, 32, 8), {"stacked": True}, lambda t: list(t.flatten(0, 1))),
    "flattened": ((6, 5, 4), {"stacked": False}, lambda t: [t.flatten(1)]),
    "gate_up": ((40, 13), {"split": 2}, lambda t: [t[:20], t[20:]]),
    "qkv": ((24, 16), {"split": [16, 4, 4]}, lambda t: [t[:16], t[16:20], t[20:]]),
    "interleaved": (
        (12, 10),
        {"split": (4, 1, 1)},
        lambda t: [t[[0, 1, 2, 3, 6, 7, 8, 9]], t[[4, 10]], t[[5, 11]]],
    ),
    "by_columns": ((9, 21), {"split": 3, "split_dim": 1}, lambda t: [t[:, :7], t[:, 7:14], t[:, 14:]]),
    "fused_experts": (
        (4, 16, 32),
        {"split": (1, 1), "split_dim": 1},
        lambda t: [expert[:, start::2] for expert in t for start in (0, 1)],
    ),
    "empty": ((0, 4), {}, lambda t: []),
}


def every_kind(**options):
    torch.manual_seed(0)
    model = nn.ParameterDict({name: torch.randn(shape) for name, (shape, _, _) in CASES.items()})
    cases = {name: (keys, cut) for name, (_, keys, cut) in CASES.items()}
    model["transposed"] = torch.randn(11, 6).t()
    model["permuted_experts"] = torch.randn(16, 4, 32).transpose(0, 1)
    cases |= {"transposed": ({"split": 2}, lambda t: [t[:3], t[3:]]), "permuted_experts": ({}, list)}
    model.conv1d, model.conv2d = nn.Conv1d(4, 6, 3), nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
    cases |= {f"{name}.weight": ({}, lambda t: [t.flatten(1)]) for name in ("conv1d", "conv2d")}
    params = {name: model.get_parameter(name).requires_grad_() for name in cases}
    model.conv1d.bias.requires_grad = model.conv2d.bias.requires_grad = False

    def matrices(tensors):
        return [m.detach().clone() for name, (_, cut) in cases.items() for m in cut(tensors[name])]

    def gradients(step, of_rank):
        generator = torch.Generator().manual_seed(10 * step + of_rank)
        return {name: torch.randn(param.shape, generator=generator) for name, param in params.items()}

    expected = matrices(params)
    reference = torch.optim.Muon(expected, **SETTINGS)
    groups = [{"params": [params[name]], "algorithm": "muon", **keys} for name, (keys, _) in cases.items()]
    settings = SETTINGS | {"model": model, "ns_dtype": torch.float32, "kernels": "torch"}
    optimizer = fd.DistributedMuon(groups, **settings, **options)
    for step in range(2):
        sum((params[name] * grad).sum() for name, grad in gradients(step, rank()).items()).backward()
        optimizer.step()
        optimizer.wait_for_params()
        for matrix, *grads in zip(
            expected, *(matrices(gradients(step, each)) for each in range(rank_count())), strict=True
        ):
            matrix.grad = sum(grads) / rank_count()
        with exactly():
            reference.step()
    torch.testing.assert_close(matrices(params), expected, rtol=0, atol=1e-5)
    return optimizer._engine.state.own_elements(optimizer._engine.params[0])


@pytest.mark.parametrize(
    ("size", "options"), [(1, {}), (2, {"bucket_cap_mb": 0.004}), (3, {"shard_grads": True})]
)
def test_each_matrix_is_updated_as_a_parameter_of_its_own_would_be(ranks, size, options):
    experts = ranks.run(size, every_kind, **options)
    assert sum(own.stop > own.start for own in experts) > (size > 1), "the experts have a single owner"


@pytest.mark.parametrize(("limit", "expected"), [(2**19, [1, 8]), (3 * 512, [1, 1, 1, 3, 3])])
def test_matrices_of_one_shape_are_batched_across_buckets_up_to_a_size(monkeypatch, limit, expected):
    monkeypatch.setattr(matrix_batches, "_HOST_BATCH", limit)
    params = [nn.Parameter(torch.randn(shape)) for shape in [(16, 32)] * 4 + [(4, 16, 32), (32, 16)]]
    optimizer = fd.DistributedMuon([{"params": params, "stacked": True}], bucket_cap_mb=1e-9, kernels="torch")
    sum(param.sum() for param in params).backward()
    with mock.patch.object(matrix_batches, "orthogonalize", wraps=orthogonalize) as spy:
        optimizer.step()
    assert sorted(len(call.args[0]) for call in spy.call_args_list) == expected


@pytest.mark.parametrize("shape", [(260, 260), (270, 600), (600, 270), (3, 100), (1, 1)])
@pytest.mark.parametrize("decay", [0.0, 1.0, 8.0])
def test_the_gram_form_and_the_symmetric_product_are_far_more_exact_than_bf16(shape, decay):
    """Real momenta have singular values that fall like a power of their rank, and some have rank 1."""
    u, s, vh = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = u * (s * torch.arange(1.0, len(s) + 1) ** -decay) @ vh
    expected = 3 * exact_iteration(matrix, DEFAULT_COEFFICIENTS, 5, 1e-7)
    actual = orthogonalize(matrix[None].clone(), [DEFAULT_COEFFICIENTS] * 5, 1e-7, factor=3)[0]
    assert (actual - expected).norm() < 1e-3 * expected.norm()
