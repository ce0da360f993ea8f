"""`DistributedMuon` follows `torch.optim.Muon` with `AdamW`."""

import contextlib
import math
from unittest import mock

import pytest
import torch

import fp8_distopt as fd
from fp8_distopt.optim.rules import matrix_batches
from tests.optim.muon.oracle import MuonOracle, Network, build, train, train_beside
from tests.oracle import assert_same_snapshots, rank, rank_count, snapshot
from tests.tiers import slow

pytestmark = pytest.mark.filterwarnings("ignore:The pool")


def follow_torch(muon, planted=False, device="cpu", **options):
    """The bound is twice the error that BF16 gives torch's own iteration, which is about 1%."""
    model = Network().to(device)
    stock, exact = (MuonOracle(model, is_exact, max_grad_norm=0.05, **muon) for is_exact in (False, True))
    _, optimizer = build(model=model, max_grad_norm=0.05, **muon, **options)
    with orthogonalizing_each_shard() if planted else contextlib.nullcontext():
        train_beside([stock, exact], model, optimizer, 4)
    assert stock.norm > 0.05
    bounds = {name: 2 * stock.error(name, exact.masters[name]) for name in model.MATRICES}
    assert max(bounds.values()) < 0.1
    stock.check_distances(optimizer, bounds)


def orthogonalizing_each_shard():
    whole = matrix_batches.orthogonalize

    def by_rows(x, **settings):
        return torch.cat([whole(shard, **settings) for shard in x.chunk(rank_count(), dim=1)], dim=1)

    return mock.patch.object(matrix_batches, "orthogonalize", by_rows)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize(
    ("muon", "ns_dtype"),
    [
        ({"adjust_lr_fn": "original"}, torch.float32),
        ({"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "momentum": 0.8}, torch.bfloat16),
    ],
)
def test_masters_and_momentum_follow_torch(ranks, size, muon, ns_dtype):
    ranks.run(size, follow_torch, muon=muon, ns_dtype=ns_dtype)


def fail_with_shards_alone():
    with pytest.raises(AssertionError, match="weight is off by"):
        follow_torch({}, planted=True)


def test_orthogonalizing_each_shard_alone_would_fail(ranks):
    ranks.run(2, fail_with_shards_alone)


@pytest.mark.gpu
@pytest.mark.parametrize("ns_dtype", [None, torch.float32])
def test_it_follows_torch_on_a_gpu(ns_dtype):
    follow_torch({}, device="cuda", kernels="triton", ns_dtype=ns_dtype)


def follow_exact(muon=None, tolerance=1e-3, of_state=2e-5, dtype=None, backwards=1, names=None, **options):
    oracle = MuonOracle(model := Network().to(dtype), exact=True, **muon or {})
    _, optimizer = build(model=model, ns_dtype=torch.float32, **muon or {}, **options)
    train_beside([oracle], model, optimizer, 3, backwards=backwards)
    oracle.check_distances(optimizer, tolerance, of_state, names)
    optimizer.check_replicas()


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "current", "kernels": "numba"},
        {"recipe": "delayed", "shard_grads": True, "backwards": 2},
        {"recipe": "blockwise", "transport": "native", "same_program": True},
        {"recipe": "mxfp8", "transport": "staged", "overlap_grad_sync": False},
        {"shard_size": 1, "bucket_cap_mb": 100},
        {"dtype": torch.float64, "bucket_cap_mb": 1e-9, "backwards": 2},
        {"dtype": torch.bfloat16, "nccl_ub": True, "shard_grads": True},
        {"muon": {"ns_steps": 0}},
        {"muon": {"ns_steps": 8, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 0.5}},
    ],
    ids=str,
)
def test_in_fp32_it_is_the_exact_iteration(ranks, options):
    ranks.run(3, follow_exact, **options)


@pytest.mark.parametrize(
    "options", [{"shard_size": 2, "shard_grads": True}, *slow({"node_size": 2})], ids=str
)
def test_replicas_and_nodes(ranks, options):
    ranks.run(4, follow_exact, recipe="current", **options)


def follow_in_low_precision(precision, dtype, bound):
    follow_exact(
        recipe="current", precision=precision, tolerance=bound, of_state=bound / 2, names=Network.MATRICES
    )
    _, optimizer = build(precision=precision)
    momenta = (b.shard.state for b in optimizer._engine.state.buffer.buckets if b.key.rule.name == "muon")
    assert {tuple(slot.dtype for slot in state) for state in momenta} == {(dtype,)}


@pytest.mark.parametrize(
    ("precision", "dtype", "bound"), [("balanced", torch.bfloat16, 0.03), ("compact", torch.int8, 0.15)]
)
def test_the_presets_hold_the_momentum_in_16_and_8_bits(ranks, precision, dtype, bound):
    ranks.run(2, follow_in_low_precision, precision=precision, dtype=dtype, bound=bound)


def test_each_step_can_have_its_own_coefficients():
    triples = [(4.0, -6.0, 2.9), (3.0, -3.2, 1.2), (2.0, -1.5, 0.5), (1.875, -1.25, 0.375)]
    follow_exact({"ns_coefficients": triples, "ns_steps": 4})


def skip_a_step():
    model, optimizer = build("current", precision="compact")
    train(model, optimizer, 2)
    before = snapshot(model, optimizer)
    model(2).backward(torch.tensor(math.nan if rank() == 1 else 1.0))
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_same_snapshots(snapshot(model, optimizer), before)


def test_a_non_finite_step_changes_neither_kind_of_group(ranks):
    ranks.run(2, skip_a_step)


def test_an_unused_matrix_is_left_alone_and_a_zero_gradient_only_decays():
    params = [torch.nn.Parameter(torch.ones(8, 8)) for _ in range(4)]
    optimizer = fd.DistributedMuon(params, lr=0.5, eps=0, kernels="torch")
    params[3].grad = torch.full((8, 8), 1e-25)  # its squares underflow
    params[0].grad, params[2].grad = torch.eye(8), torch.zeros(8, 8)
    optimizer.step()
    assert params[0][0, 0] < 0.7 and (params[1] == 1).all() and (params[2] == 0.95).all()
    torch.testing.assert_close(params[3], params[2])


def train_with_and_without_overlap():
    results = []
    for overlap in (True, False):
        model, optimizer = build("current", overlap_grad_sync=overlap, overlap_param_sync=overlap)
        train(model, optimizer, 3)
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)


def test_overlap_changes_no_bit(ranks):
    ranks.run(3, train_with_and_without_overlap)


def test_autocast_around_the_step_changes_no_bit():
    results = []
    for enabled in (True, False):
        model, optimizer = build(ns_dtype=torch.float32)
        model(0).backward()
        with torch.autocast("cpu", enabled=enabled):
            optimizer.step()
        results.append(snapshot(model, optimizer))
    assert_same_snapshots(*results)
