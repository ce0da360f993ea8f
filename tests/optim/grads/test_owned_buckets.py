"""The collectives of buckets whose shards are unequal, because each matrix has one owner."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.bench import growth
from fp8_distopt.comm.gloo import Tag
from fp8_distopt.comm.native import NativeTransport
from fp8_distopt.comm.sends import SendTransport
from fp8_distopt.kernels import reference
from fp8_distopt.optim.buffers import wire
from fp8_distopt.runtime import devices
from tests import internals
from tests.models import BACK_ENDS
from tests.optim.grads.test_two_levels import gradient_of, on_the_wire
from tests.optim.test_growth import calls
from tests.oracle import assert_same_bits, rank, rank_count
from tests.replay import graphs_on
from tests.tiers import slow

# Each list is one bucket. On four ranks: one owner; one large and two small ones; all four; a stack on three.
BUCKETS = [
    [(70, 75)],
    [(90, 200), (9, 30), (33, 20)],
    [(40, 41), (50, 30), (30, 40), (45, 55)],
    [(3, 32, 48)],
]


def muon_of(params, **options):
    group = {"params": params, "algorithm": "muon", "stacked": True}
    return fd.DistributedMuon([group], **{"kernels": "torch"} | options)


def sum_exactly(device="cpu", **options):
    """Integers up to 16 survive FP8, but the sum of four backward passes would not."""
    for shapes, smallest_slice in zip(BUCKETS * 2, [1e9] * len(BUCKETS) + [0] * len(BUCKETS), strict=True):
        generator, end = torch.Generator().manual_seed(0), min(4, 16 // rank_count() + 1)
        params = [nn.Parameter(torch.zeros(shape, device=device)) for shape in shapes]
        grads = [torch.randint(0, end, (rank_count(), *s), generator=generator).to(device) for s in shapes]
        with mock.patch.object(wire, "SMALLEST_SLICE_BYTES", smallest_slice):
            optimizer = muon_of(params, lr=1, weight_decay=0, momentum=0, ns_steps=0, **options)
        assert internals.buckets(optimizer)[0].plan.sizes is not None
        for _ in range(4):
            sum((param * grad[rank()]).sum() for param, grad in zip(params, grads, strict=True)).backward()
        means = [4 * grad.float().mean(0) for grad in grads]
        assert all(torch.equal(param.grad.clone(), mean) for param, mean in zip(params, means, strict=True))
        optimizer.step()  # with no Newton-Schulz steps, the update is the gradient over its norm
        optimizer.wait_for_params()
        for param, mean in zip(params, means, strict=True):
            factor = max(1, param.shape[-2] / param.shape[-1]) ** 0.5
            expected = -factor * mean / torch.linalg.matrix_norm(mean, keepdim=True)
            torch.testing.assert_close(param.detach(), expected, rtol=0.02, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "precision", "options"),
    [
        (2, "compact", {}),
        (4, "compact", {}),
        (4, "compact", {"kernels": "numba", "node_size": 2, "shard_grads": True}),
        (4, "balanced", {"transport": "native", "node_size": 2}),
        (4, "full", {}),
        (4, "full", {"transport": "native", "node_size": 2, "shard_grads": True}),
        (4, "compact", {"transport": "staged"}),
        (4, "full", {"transport": "staged"}),
        (4, "compact", {"transport": "native", "shard_size": 2}),
        (4, fd.Precision(wire="fp8"), {"node_size": 2}),
        (4, fd.Precision(wire="bf16"), {"shard_grads": True}),
        (8, "compact", {"node_size": 2}),
        pytest.param(  # Triton's interpreter cannot run in two threads, as the CPU's transport would have it
            4,
            "compact",
            {"kernels": "triton", "transport": "native"},
            marks=[*BACK_ENDS[2].marks, pytest.mark.slow],
        ),
    ],
    ids=str,
)
def test_sums_and_gathers_are_exact(ranks, size, precision, options):
    ranks.run(size, sum_exactly, precision=precision, **options)


def compare_roundings(precision):
    """The oracle rounds with torch's casts: each gradient to the wire format, and their sum to BF16."""
    param = nn.Parameter(torch.zeros(16, 256))
    _optimizer = muon_of([param], precision=precision)
    (param.view(-1) * gradient_of(rank(), param.numel())).sum().backward()
    ours = param.grad.clone().double().view(4, -1) * 4
    own, *others = (gradient_of(other, param.numel()).view(4, -1) for other in range(4))
    magnitude = sum(grad.abs() for grad in (own, *others))
    for piece in range(4):
        terms = (
            g[piece] if r == piece else on_the_wire(g[piece], precision) for r, g in enumerate(others, 1)
        )
        expected = own[piece] + sum(term.float() for term in terms).bfloat16().double()
        # What is left is the rounding of the sum to BF16, and of its average.
        assert ((ours[piece] - expected).abs() <= 2**-6.9 * expected.abs() + 2**-20 * magnitude[piece]).all()


@pytest.mark.parametrize("precision", ["balanced", "compact"])
def test_a_relay_rounds_the_sum_only_to_bf16(ranks, precision):
    ranks.run(4, compare_roundings, precision=precision)


def after_some_steps(device="cpu", replayed=False, uneven=False, **options):
    """Three buckets of one owner each, so that one's delivery meets the next one's first exchange."""
    params = [nn.Parameter(torch.zeros(16, 256, device=device)) for _ in range(3)]
    optimizer = muon_of(params, ns_steps=0, precision="compact", bucket_cap_mb=0.008, **options)
    grad = gradient_of(rank(), 16 * 256).view(16, 256).to(device)

    def iterate():
        for _ in range(1 + uneven * rank()):
            sum((param * grad).sum() for param in params).backward()
        optimizer.step()
        optimizer.wait_for_params()

    devices.warm_up(iterate, torch.device(device)) if replayed else iterate()
    step = devices.capture(iterate, torch.device(device))[0] if replayed else iterate
    for _ in range(2):
        grad.copy_(grad.roll(1, 0))
        step()
    return torch.stack(params).detach()


def compare_replay(device="cpu", **options):
    with graphs_on(torch.device(device)):
        assert_same_bits(*(after_some_steps(device, replayed, **options) for replayed in (True, False)))


@pytest.mark.parametrize("node_size", [2, *slow(1)])
def test_a_relay_can_be_replayed(ranks, node_size):
    ranks.run(4, compare_replay, transport="native", node_size=node_size, shard_grads=True)


def compare_transports(**options):
    """The process group's collectives are launched by one thread, and the CPU's own by several."""
    assert_same_bits(*(after_some_steps(uneven=True, transport=t, **options) for t in ("auto", "native")))


@pytest.mark.parametrize("options", [{"shard_grads": True}, *slow({"node_size": 2})], ids=str)
def test_relays_keep_their_order_when_ranks_run_different_numbers_of_backwards(ranks, options):
    ranks.run(4, compare_transports, **options)


@pytest.mark.parametrize("precision", ["full", "balanced"])
def test_an_iteration_on_one_rank_of_1024_makes_the_calls_of_one_on_8(precision):
    work = {}
    for size in (8, 1024):
        params = [nn.Parameter(torch.zeros(512, 512)) for _ in range(2)]
        with growth.one_rank_of(size), mock.patch.object(reference, "sum_wire"):  # which loops over the ranks
            optimizer = muon_of(params, ns_steps=0, precision=precision, bucket_cap_mb=0.5)
            for _ in range(2):
                work[size] = calls(partial(iterate_once, params, optimizer))
    assert work[1024] <= 1.1 * work[8]


def iterate_once(params, optimizer):
    sum(param.sum() for param in params).backward()
    optimizer.step()


def bytes_to_peers(work):
    """Count what `work` sends to each peer in one level, without the norm's and the scales' all-reduces."""
    sent, send = Counter(), SendTransport._send

    def count(transport, outgoing, tag):
        if tag % len(Tag) != Tag.SMALL:
            sent.update({peer: part.nbytes for peer, part in enumerate(outgoing) if peer != transport.rank})
        return send(transport, outgoing, tag)

    with mock.patch.object(SendTransport, "_send", count):
        work()
    return sent


def traffic_of_one_matrix(precision):
    param = nn.Parameter(torch.zeros(96, 256))
    optimizer = muon_of([param], precision=precision)
    reduced = bytes_to_peers(lambda: (param.sum().backward(), optimizer._engine.wait_for_grads()))
    gathered = bytes_to_peers(lambda: (optimizer.step(), optimizer.wait_for_params()))
    return reduced[0], gathered.total(), optimizer.memory_report()["held"]["staging"]


@pytest.mark.parametrize(("precision", "on_wire", "delivered"), [("compact", 260 / 256, 2), ("full", 4, 4)])
@pytest.mark.parametrize(("size", "copies"), [(2, 1), (3, 2), (4, 1.5)])
def test_an_owners_link_is_spared_from_four_ranks_up(ranks, size, copies, precision, on_wire, delivered):
    to_owner, gathered, staging = zip(
        *ranks.run(size, traffic_of_one_matrix, precision=precision), strict=True
    )
    numel = 96 * 256
    assert sum(to_owner) == (copies * on_wire if size < 4 else 3 / 4 * (on_wire + delivered)) * numel
    assert gathered[0] == copies * 4 * numel and sum(gathered) == (size - 1) * 4 * numel
    assert max(staging) <= 4 * numel * (size - 1) / size  # as for equal shards


def groups_that_carry_one_matrix():
    param, sizes = nn.Parameter(torch.zeros(96, 256)), []
    optimizer = muon_of([param], transport="native", node_size=2)

    def recorded(name):
        call = getattr(NativeTransport, name)
        return lambda transport, *args: sizes.append(transport.size) or call(transport, *args)

    names = "reduce_scatter_unequal", "all_gather_unequal"
    with mock.patch.multiple(NativeTransport, **{name: recorded(name) for name in names}):
        param.sum().backward()
        optimizer.step()
        optimizer.wait_for_params()
    return sizes


def test_rings_of_one_owner_take_the_flat_group(ranks):
    assert ranks.run(4, groups_that_carry_one_matrix) == [[4, 4]] * 4
