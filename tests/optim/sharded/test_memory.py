"""What `shard_params` holds and sends, counted from live storages and by the transport."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests.live_memory import LiveBytes
from tests.optim.buffers.test_memory import bytes_since, live_storages
from tests.optim.weights.test_overlap import LazyTransport
from tests.oracle import rank_count
from tests.tiers import product, slow

RECIPES = ("current", "delayed", "blockwise", "mxfp8")
LAYERS, BUFFERS = 8, 4  # each layer is a bucket, and each pool has four buffers
FEWEST = LAYERS + 3 * (LAYERS - BUFFERS)  # gathers in four passes, of which three start with a full pool


class Job:
    """A stack of square layers under "compact", whose transport notes all that it is handed."""

    def __init__(self, recipe="current", width=96, layers=LAYERS, reentrant=None, **options):
        self.model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        if recipe is not None:
            fd.convert_to_fp8(self.model, recipe)
        self.width, self.reentrant, self.transport = width, reentrant, LazyTransport()
        defaults = {"precision": "compact", "shard_params": True, "kernels": "torch"}
        self.optimizer = fd.DistributedAdam(
            self.model.parameters(),
            model=self.model,
            bucket_cap_mb=2 * width**2 / 2**20,
            transport=self.transport,
            **defaults | options,
        )

    def forward(self):
        x = torch.ones(1, self.width, requires_grad=True)  # so that backward reads the first layer too
        for layer in self.model:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return x.sum()

    def step(self, micro_batches=1):
        for _ in range(micro_batches):
            self.forward().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def handed(self, work, *args):
        """Return the sizes of the all-gathers and of the reductions that `work` launches."""
        self.transport.handed.clear()
        work(*args)
        return [[n for kind, _, n in self.transport.handed if kind == k] for k in ("gather", "reduce")]


def count_from_outside(recipe):
    before, job = live_storages(), Job(recipe, width=384)
    weights, count = job.width**2, LAYERS * job.width**2
    gathered = weights * (1 + 1 / 32 * (recipe == "mxfp8"))  # codes, and the scales that travel with them
    # BF16 gradients, FP8 gradients going out and coming in, and a weight with its transpose.
    pools = BUFFERS * (2 * weights + 2 * weights * 260 / 256 + 2 * gathered)
    # Every rank has each weight's three amax histories. Their 12 KiB matter only for weights this small.
    histories = LAYERS * 3 * 1024 * 4 * (recipe == "delayed")
    job.step()
    gathers, reductions = job.handed(job.step)

    at_rest, report = bytes_since(before), job.optimizer.memory_report()
    with LiveBytes() as allocated:  # it also sees what only autograd refers to
        loss = job.forward()
    for held in (at_rest, bytes_since(before), at_rest + allocated.now):
        assert 7 < (held - pools - histories) / count * rank_count() <= 7.2
    loss.backward()

    # Backward starts with the buckets that forward left in the pool, which matters little in a deep model.
    saved = BUFFERS * gathered
    assert 3 < (sum(gathers) + sum(reductions) + saved) / count <= 3.1

    assert report["held_total"] == pytest.approx(at_rest, abs=1000)
    assert sum(size for kind, size in report["held"].items() if kind.endswith("pool")) == pools
    assert report["sent"]["gradients"] == sum(reductions)
    assert report["sent"]["weights"] == sum(gathers) + saved
    assert report["sent_total"] / count <= 3.1


@pytest.mark.parametrize(
    ("size", "recipe"),
    product([2, 3], RECIPES, slow_if=lambda *case: case != (3, "mxfp8")),
)
def test_compact_holds_and_sends_what_it_promises(ranks, size, recipe):
    ranks.run(size, count_from_outside, recipe=recipe)


def copies_under_autocast(**options):
    """Return the bytes that forward leaves allocated, over those of one weight in BF16."""
    job = Job(None, **options)
    before = live_storages()
    with torch.autocast("cpu", torch.bfloat16):  # whose cache lasts until its end
        with LiveBytes() as allocated:
            loss = job.forward()
        held = max(allocated.now, bytes_since(before))
    loss.backward()
    return held / (2 * job.width**2)


def test_autocast_piles_up_no_whole_copies_of_plain_weights(ranks):
    assert max(ranks.run(2, copies_under_autocast)) < 0.25
    assert min(ranks.run(2, copies_under_autocast, shard_params=False)) >= LAYERS


def count_gathers(**options):
    job = Job(**options)
    job.step()  # which teaches the order of the reads
    gathers, reductions = job.handed(job.step, 2)
    assert len(reductions) == 2 * len(job.model)
    return len(gathers), job.optimizer.memory_report()["sent"]["weights"] / gathers[0]


@pytest.mark.parametrize(
    ("options", "gathers", "reported"),
    [
        ({}, FEWEST, 2 * LAYERS),
        ({"keep_for_backward": True}, 2 * LAYERS, LAYERS),
        ({"keep_until_step": True}, LAYERS, LAYERS),
        ({"reentrant": False}, FEWEST, 2 * LAYERS),
        *slow(
            ({"reentrant": True}, FEWEST, 2 * LAYERS),
            ({"reentrant": False, "recipe": None}, FEWEST, 2 * LAYERS),
            ({"overlap_param_sync": False}, FEWEST, 2 * LAYERS),
            ({"keep_for_backward": ["3", "4"], "layers": LAYERS + 2}, FEWEST + 2 * 2, 2 * LAYERS + 2),
            ({"keep_until_step": ["3", "4"], "layers": LAYERS + 2}, FEWEST + 2, 2 * LAYERS + 2),
        ),
    ],
    ids=str,
)
def test_a_step_of_two_micro_batches_wastes_no_gather(ranks, options, gathers, reported):
    """Recomputation shares backward's gather. The report is of one micro-batch, and ignores the pool."""
    assert ranks.run(2, count_gathers, **options) == [(gathers, reported)] * 2


def held_with_keep_for_backward():
    job = Job(keep_for_backward=True)
    job.step()
    job.forward().backward()
    before, whole = live_storages(), 2 * LAYERS * job.width**2  # the codes and their transposes
    loss = job.forward()
    assert bytes_since(before) == pytest.approx(whole, rel=0.02)
    assert job.optimizer.memory_report()["held"]["weight_pool"] == whole
    loss.backward()
    assert bytes_since(before) < 0.01 * whole


def test_keep_for_backward_holds_weights_only_until_backward_ends(ranks):
    ranks.run(2, held_with_keep_for_backward)


def launched_when_each_layer_starts(overlap):
    job, launched = Job(overlap_param_sync=overlap), []

    def note(*_):
        launched.append(job.transport.events.count("gather starts"))

    job.step()
    job.forward().backward()
    for layer in job.model:
        layer.register_forward_pre_hook(note)
        layer.register_full_backward_pre_hook(note)
    job.transport.events.clear()
    job.optimizer.step()
    job.forward().backward()
    return launched


@pytest.mark.parametrize("overlap", [True, *slow(False)])
def test_prefetching_launches_each_gather_before_its_layer_starts(ranks, overlap):
    # How many gathers there must have been for each layer to run, in forward and then in backward.
    needed = [*range(1, LAYERS + 1), *[LAYERS] * BUFFERS, *range(LAYERS + 1, 2 * LAYERS - BUFFERS + 1)]
    for launched in ranks.run(2, launched_when_each_layer_starts, overlap=overlap):
        late = sum(actual < least for actual, least in zip(launched, needed, strict=True))
        assert late == (0 if overlap else needed[-1])


def gathers_for_each_token():
    job = Job()
    with torch.no_grad():
        passes = [len(job.handed(job.forward)[0]) for _ in range(3)]
        with job.optimizer.gathered_params():
            return passes, job.handed(job.forward)[0]


def test_a_generation_loop_gathers_each_bucket_once_for_each_token(ranks):
    assert ranks.run(2, gathers_for_each_token) == [([LAYERS] * 3, [])] * 2
