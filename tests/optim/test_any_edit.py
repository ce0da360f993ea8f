"""Random edits, aliases, swaps, copies, saves and steps, beside plain FP32 parameters under AdamW.

Both sides get the same gradients. Every element has a bound for how far a read may be from the oracle, and
one for its master. Only an operation that computes from a rounded read passes that error on to the master.
So does every edit of a BF16 parameter, which is a plain tensor.
"""

import copy
import io
import random
from typing import NamedTuple

import pytest
import safetensors.torch
import torch
from torch import nn

import fp8_distopt as fd
from fp8_distopt.runtime.torch_private import CAN_MOVE_STORAGES
from tests.oracle import assert_is_cast_of, rank, rank_count

SIZE = 32
ADAMW = {"lr": 0.01, "weight_decay": 0.1}
BF16, ROUNDING = 2, [2**-4, 2**-4 + 2**-8, 2**-8, 0.0]  # by layer: FP8 for FP32 and for BF16, BF16, FP32
ALIASES = [lambda t: t.data, lambda t: t.detach()]
VIEWS = [
    lambda t: t,
    lambda t: t.t(),
    lambda t: t[3:20],
    lambda t: t[:, ::2],
    lambda t: t.t()[5],
    lambda t: t.view(-1)[100:900].view(20, 40),
]


def layers(seed):
    torch.manual_seed(seed)
    dtypes = [torch.float32, torch.bfloat16, torch.bfloat16, torch.float32]
    return nn.ModuleList(nn.Linear(SIZE, SIZE, bias=False, dtype=dtype) for dtype in dtypes)


class Twin(NamedTuple):
    """One of our tensors, the oracle's, and the two bounds. All four alias in the same way."""

    layer: int
    ours: torch.Tensor
    theirs: torch.Tensor
    read_bound: torch.Tensor
    master_bound: torch.Tensor

    @classmethod
    def of(cls, layer, ours, theirs):
        twin = cls(layer, ours, theirs, torch.zeros(SIZE, SIZE), torch.zeros(SIZE, SIZE))
        twin.read_bound.copy_(twin.rounded_bound())
        return twin

    def map(self, function):
        return Twin(self.layer, *map(function, self[1:]))

    def rounded_bound(self):
        subnormal = 1e-5 * (self.layer < BF16)
        return (
            self.read_bound
            + (self.theirs.detach().abs() + self.read_bound) * ROUNDING[self.layer]
            + subnormal
        )

    def check(self, values, bound):
        excess = (values.detach().float() - self.theirs.detach()).abs() - bound
        assert excess.max() < 1e-6, f"layer {self.layer} exceeds its bound by {excess.max()}"


class Program:
    """Each public method is one thing that a script may do next."""

    def __init__(self, seed, folder):
        self._random, self._folder, self._draws = random.Random(seed), folder, seed * 1000
        choose = self._random.choice
        self._model, self._plain = layers(seed), layers(seed).float()
        self._recipe = choose(["current", "delayed", "blockwise", "mxfp8"])
        fd.convert_to_fp8(self._model[:2], self._recipe)
        options = {"bucket_cap_mb": choose([0.004, 1]), "shard_grads": choose([False, True]), **ADAMW}
        self._optimizer = fd.DistributedAdam(
            self._model.parameters(), model=self._model, kernels="torch", **options
        )
        self._adamw = torch.optim.AdamW(self._plain.parameters(), **ADAMW)
        self._twins = [Twin.of(i, self._model[i].weight, self._plain[i].weight) for i in range(4)]
        self._aliases, self._swapped_out, self._saved = [], {}, None

    def edit(self):
        twin = self._target()
        x, mask = self._draw(twin.ours, 0.05), self._draw(twin.ours, 1) > -1
        factor = self._random.choice([0.999, 0.5, 1.5, -1])
        way = self._random.choice(
            [
                lambda t: t.mul_(factor),
                lambda t: t.add_(x.to(t.dtype)),
                lambda t: t.add_(x.to(t.dtype)).sub_(x.to(t.dtype)),
                lambda t: t.clamp_(-0.1, 0.1),
                lambda t: t.lerp_(x.to(t.dtype), 0.25),
                lambda t: t.mul_(mask),
                lambda t: t.masked_fill_(~mask, 0.125),
                lambda t: torch._foreach_div_([t], 2),
            ]
        )
        largest = twin.theirs.abs() + twin.read_bound
        way(twin.ours), way(twin.theirs)
        for bound in twin[3:]:
            bound.mul_(max(factor, 1))
        if twin.layer == BF16:
            twin.read_bound.add_((largest + x.abs() + twin.theirs.abs()) * 2**-7)

    def overwrite(self):
        twin, way = self._target(), self._random.randrange(3)
        if way == 0:
            twin = twin.map(lambda t: t[1:3])
        before, values = twin.ours.clone(), self._draw(twin.ours, 0.1)
        error = (before - twin.theirs).abs() + twin.master_bound
        if way == 2:
            twin.ours.copy_(before * 0.995), twin.theirs.mul_(0.995)
            for bound in twin[3:]:
                bound.copy_(error + before.abs() * 2**-7 * (before.itemsize == 2))
            return
        for tensor in twin[1:3]:
            tensor.copy_(values) if way else tensor.fill_(0.0625)
        for bound in twin[3:]:  # an element that already had its value keeps its low bits
            bound.copy_(torch.where(before == twin.theirs, error + bound, 0))

    def keep_an_alias(self):
        self._aliases = [*self._aliases[-4:], self._fresh_target()]

    def swap_in(self):
        twin = self._random.choice(self._twins)
        self._swapped_out.setdefault(twin.layer, twin.map(self._random.choice(ALIASES)))
        values = self._draw(twin.ours, 0.1)
        self._assign(Twin.of(twin.layer, values.clone(), values.float()))

    def swap_back(self):
        while self._swapped_out:
            self._assign(self._swapped_out.popitem()[1])

    def evaluate_other_values_on_one_rank(self):
        twin, who = self._random.choice(self._twins), self._random.randrange(rank_count())
        values = self._draw(twin.ours, 0.1)
        if who == rank():
            backup = twin.ours.detach().clone()
            twin.ours.data.copy_(values)
            self._check_forward(Twin.of(twin.layer, twin.ours, values.float()))
            twin.ours.data.copy_(backup)

    def forward(self):
        for twin in self._twins:
            self._check_forward(twin)

    def copy(self):
        torch.save(self._model, file := io.BytesIO())
        copies = [copy.deepcopy(self._model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
        for index, layer in enumerate(self._random.choice(copies)):
            assert torch.equal(layer.weight, self._model[index].weight)
            before = layer.weight.detach().clone()
            assert torch.equal(layer.weight.data.neg_(), -before)

    def save_weights(self):
        named = {name: param.detach() for name, param in self._model.named_parameters()}
        tensors = self._random.choice([named, self._model.state_dict()])
        for name, values in safetensors.torch.load(safetensors.torch.save(tensors)).items():
            assert torch.equal(values, named[name])

    def save(self):
        state = self._random.random() < 0.5 and self._optimizer.full_state_dict()
        if not state:
            fd.save_checkpoint(self._folder, self._model, self._optimizer)
        bounds = [(self._master_bound(twin), twin.rounded_bound()) for twin in self._twins]
        self._saved = state, copy.deepcopy((self._plain.state_dict(), self._adamw.state_dict(), bounds))

    def load(self):
        if self._saved is not None and self._can_step():
            state, (weights, moments, bounds) = self._saved
            if state:
                self._optimizer.load_state_dict(state)
            else:
                fd.load_checkpoint(self._folder, self._model, self._optimizer)
            self._plain.load_state_dict(weights), self._adamw.load_state_dict(copy.deepcopy(moments))
            self._set_bounds(bounds)

    def step(self):
        if not self._can_step():
            return
        for layer, plain in zip(self._model, self._plain, strict=True):
            grads = [self._draw(layer.weight, 1) for _ in range(rank_count())]
            layer.weight.grad, plain.weight.grad = grads[rank()], sum(g.float() for g in grads) / len(grads)
        bounds = [[self._master_bound(twin)] * 2 for twin in self._twins]
        self._optimizer.step(), self._adamw.step()
        self._set_bounds(bounds)
        self._optimizer.zero_grad()

    def _can_step(self):
        return CAN_MOVE_STORAGES or not (self._swapped_out or self._aliases)

    def _master_bound(self, twin):
        return twin.rounded_bound() if twin.layer == BF16 else twin.master_bound.clone()

    def _set_bounds(self, bounds):
        for twin, (of_master, of_read) in zip(self._twins, bounds, strict=True):
            twin.master_bound.copy_(of_master), twin.read_bound.copy_(of_read.maximum(of_master))
            twin.read_bound.copy_(twin.rounded_bound())

    def _check(self):
        for twin in (*self._aliases, *self._swapped_out.values()):  # first: they must need no wait
            twin.check(twin.ours, twin.rounded_bound())
        for twin in self._twins:
            twin.check(self._model[twin.layer].weight, twin.rounded_bound())
        for twin, state in zip(self._twins, self._optimizer.full_state_dict()["state"].values(), strict=True):
            twin.check(state["master"], self._master_bound(twin))

    def _finish(self):
        self.swap_back()
        self._aliases.clear()
        self.step()
        self._optimizer.check_replicas()
        for layer in self._model:
            assert_is_cast_of(layer.weight, self._optimizer.full_state(layer.weight)["master"])

    def _check_forward(self, twin):
        twin.read_bound.copy_(twin.rounded_bound())
        with torch.no_grad():
            twin.check(self._model[twin.layer](torch.eye(SIZE).to(twin.ours.dtype)).t(), twin.rounded_bound())

    def _assign(self, new):
        twin = self._twins[new.layer]
        twin.ours.data, twin.theirs.data = new.ours, new.theirs
        self._twins[new.layer] = new._replace(ours=twin.ours, theirs=twin.theirs)

    def _fresh_target(self):
        choose = self._random.choice
        return choose(self._twins).map(choose(ALIASES)).map(choose(VIEWS))

    def _target(self):
        use_kept = self._aliases and self._random.random() < 0.5
        return self._random.choice(self._aliases) if use_kept else self._fresh_target()

    def _draw(self, like, size):
        self._draws += 1
        values = torch.randn(like.shape, generator=torch.Generator().manual_seed(self._draws))
        return (values * size).to(like.dtype)


ODDS = {
    Program.edit: 8,
    Program.overwrite: 3,
    Program.keep_an_alias: 3,
    Program.swap_in: 2,
    Program.swap_back: 2,
    Program.evaluate_other_values_on_one_rank: 1,
    Program.forward: 2,
    Program.copy: 1,
    Program.save_weights: 1,
    Program.save: 2,
    Program.load: 1,
    Program.step: 5,
}


def run_programs(seeds, folder):
    for seed in seeds:
        program = Program(seed, folder / str(seed))
        actions = [*random.Random(-seed).choices(list(ODDS), list(ODDS.values()), k=40), Program._finish]
        for done, action in enumerate(actions, start=1):
            try:
                action(program)
                program._check()
            except Exception as error:
                raise AssertionError(
                    f"seed {seed}: {' '.join(a.__name__ for a in actions[:done])}"
                ) from error


@pytest.mark.parametrize("size", [1, 2])
def test_any_mix_of_edits_follows_plain_parameters(ranks, tmp_path, size):
    ranks.run(size, run_programs, seeds=range(100 * size, 100 * size + 4), folder=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_many_more_mixes(ranks, tmp_path, size):
    ranks.run(size, run_programs, seeds=range(1000 * size, 1000 * size + 20), folder=tmp_path)
