"""One program under `shard_grads` and under `shard_params`, whose results must be bit-equal."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8_distopt as fd
from tests.oracle import assert_same_bits, assert_same_snapshots, rank, snapshot

VOCABULARY, WIDTH = 96, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)  # MXFP8 scales the two differently

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Lm(nn.Module):
    """It has more buckets than the pool has buffers. Its head is tied, and read by the parent."""

    def __init__(self, seed=0, depth=4):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(9, WIDTH) / 10)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.reentrant = None

    def forward(self, tokens, skip=()):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for block in (block for number, block in enumerate(self.blocks) if number not in skip):
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x @ self.embedding.weight.t() / WIDTH


def tokens(number):
    generator = torch.Generator("cpu").manual_seed(100 * number + rank())
    return torch.randint(VOCABULARY, (2, 8), generator=generator, device="cpu").to(torch.get_default_device())


def loss_of(model, number, **options):
    logits = model(tokens(number), **options).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens(number + 50).flatten())


def build(recipe="current", make=Lm, muon=False, dtype=None, seed=0, **options):
    model = make(seed=seed).to(dtype)
    if recipe is not None:
        fd.convert_to_fp8(model, recipe)
    kind = partial(fd.DistributedMuon, ns_dtype=torch.float32) if muon else fd.DistributedAdam
    defaults = {"lr": 0.01, "model": model, "bucket_cap_mb": 0.004, "kernels": "torch", "max_grad_norm": 1.0}
    return model, kind(model.parameters(), **defaults | options)


def train(model, optimizer, steps=2, first=0, micro_batches=2, **options):
    losses = []
    for step in range(first, first + steps):
        for micro_batch in range(micro_batches):
            (loss := loss_of(model, step * micro_batches + micro_batch, **options)).backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def assert_twins_agree(program=train, build=build, sharded=None, **options):
    """`program(model, optimizer)` returns a list of tensors. Only the sharded twin gets `sharded`."""
    results = []
    for own in ({"shard_grads": True}, {"shard_params": True} | (sharded or {})):
        model, optimizer = build(**options, **own)
        results.append((program(model, optimizer), snapshot(model, optimizer)))
        assert ("weight_pool" in optimizer.memory_report()["held"]) == ("shard_params" in own)
    (expected, expected_state), (actual, state) = results
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)
    assert_same_snapshots(state, expected_state)
