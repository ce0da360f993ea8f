"""Random programs, the same on every rank, against torch's AdamW and Muon on the averaged gradients."""

import contextlib
import copy
import math
import random
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import fp8_distopt as fd
from tests.models import batch
from tests.optim.muon.oracle import SETTINGS, MuonOracle
from tests.oracle import Oracle, assert_same_snapshots, rank, rank_count, snapshot
from tests.tiers import slow

ADAMW = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.5}


class Branches(nn.Module):
    MATRICES = ("trunk.weight", *(f"heads.{head}.weight" for head in range(3)))

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.trunk = nn.Linear(32, 48)
        self.heads = nn.ModuleList([nn.Linear(48, 16), nn.Linear(48, 13), nn.Linear(48, 7).bfloat16()])

    def forward(self, x, head):
        return self.heads[head](self.trunk(x).tanh().to(self.heads[head].weight.dtype)).float()


class Program:
    """Each public method is one thing that a training script may do next."""

    def __init__(self, seed, folder, muon, sharding=None):
        self._sharding = sharding or {}
        self._random, self._folder, self._batches, self._muon = random.Random(seed), folder, 0, muon
        self._oracle = MuonOracle(Branches(seed), True, 0.5) if muon else Oracle(Branches(seed), **ADAMW)
        self._build(seed)
        self._poisoned, self._skipped, self._saved, self._pending = False, 0, None, None

    def backward(self):
        with self._optimizer.no_sync() if self._random.random() < 0.4 else contextlib.nullcontext():
            self._oracle.observe(self._loss()).backward()

    def backward_on_one_rank(self):
        loss, who = self._loss(), self._random.randrange(rank_count())
        if who == rank() and not self._options["shard_grads"]:
            with self._optimizer.no_sync():
                self._oracle.observe(loss).backward()

    def backward_with_a_nan(self):
        factor = self._random.choice([math.nan, math.inf])
        (self._loss() * (factor if self._random.randrange(rank_count()) == rank() else 1)).backward()
        self._poisoned = True

    def clear(self):
        self._random.choice([self._optimizer, self._model]).zero_grad()
        self._oracle.local, self._poisoned = {}, False

    def step(self):
        self._optimizer.step()
        if self._poisoned:
            self._skipped += 1
        else:
            self._oracle.step()
        # Reading the state ends the gather, which some steps must leave to whatever comes next.
        if not self._poisoned and self._random.random() < 0.7:
            self._oracle.check(self._optimizer, tolerance=1e-4)
        assert self._optimizer.skipped_steps == self._skipped
        self.clear()

    def evaluate(self):
        who = self._random.randrange(rank_count() + 1)
        if who in (rank(), rank_count()):
            with torch.no_grad():
                early = self._model(batch(0), 0)
                self._optimizer.wait_for_params()
                assert torch.equal(early, self._model(batch(0), 0))

    def write_a_weight(self):
        name = self._random.choice(list(self._oracle.masters))
        param = self._model.get_parameter(name)
        values = torch.randn(param.shape, generator=torch.Generator().manual_seed(self._batches)) / 5
        values = values.to(param.dtype)
        unchanged = param.detach() + 0 == values  # such elements keep their masters
        way = self._random.randrange(3)
        if way == 0:
            self._model.load_state_dict({name: values}, strict=False)
        elif way == 1:
            param.data.copy_(values)
        else:
            param.data = values.clone()
        self._oracle.masters[name].copy_(torch.where(unchanged, self._oracle.masters[name], values))

    def change_the_learning_rate(self):
        lr = self._random.choice([0.0, 0.003, 0.01])
        for optimizer in (self._optimizer, self._oracle.optimizer):
            optimizer.param_groups[0]["lr"] = lr

    def save(self):
        way = self._random.choice(["blocking", "background", "full_state_dict"])
        state = self._optimizer.full_state_dict() if way == "full_state_dict" else None
        if state is None:
            background = way == "background"
            self._pending = fd.save_checkpoint(
                self._folder, self._model, self._optimizer, None, background=background
            )
        expected = copy.deepcopy((self._oracle.masters, self._oracle.optimizer.state_dict()))
        self._saved = state, expected, self._skipped, snapshot(self._model, self._optimizer)

    def load(self):
        if self._saved is None:
            return
        state, (masters, adamw_state), self._skipped, then = self._saved
        if state is None:
            fd.load_checkpoint(self._folder, self._model, self._optimizer)
        else:
            self._optimizer.load_state_dict(state)
        assert_same_snapshots(snapshot(self._model, self._optimizer), then)
        self._oracle.optimizer.load_state_dict(copy.deepcopy(adamw_state))
        for name, master in masters.items():
            self._oracle.masters[name].copy_(master)

    def restart(self):
        if self._saved is not None:
            self._optimizer.wait_for_readers()
            self._build(self._random.randrange(100))
            self._oracle.local, self._poisoned = {}, False
            self.load()

    def _finish(self):
        self.clear()
        self.backward()
        self._optimizer.step()
        self._oracle.step()
        self._oracle.check(self._optimizer, tolerance=1e-4)
        if self._pending is not None:
            self._pending.wait()

    def _build(self, seed):
        choose = self._random.choice
        self._options = {
            "bucket_cap_mb": choose([0.001, 0.008, 1]),
            "overlap_param_sync": choose([True, True, False]),
            "shard_grads": choose([False, False, True]),
            "shard_size": choose([None, None, 1]),
        }
        if rank_count() == 4:
            self._options |= {"shard_size": choose([None, 1, 2]), "node_size": choose([1, 2, 2])}
        self._options |= self._sharding
        self._model = self._oracle.model = fd.convert_to_fp8(Branches(seed))
        muon = partial(fd.DistributedMuon, **ADAMW | SETTINGS, ns_dtype=torch.float32)
        make = muon if self._muon else partial(fd.DistributedAdam, **ADAMW)
        self._optimizer = make(self._model.parameters(), model=self._model, kernels="torch", **self._options)

    def _loss(self):
        self._batches += 1
        heads = [self._random.randrange(3) for _ in range(rank_count())]
        return (self._model(batch(self._batches), heads[rank()]) - 0.5).square().mean()


ODDS = {
    Program.backward: 8,
    Program.step: 6,
    Program.backward_on_one_rank: 1,
    Program.backward_with_a_nan: 1,
    Program.clear: 1,
    Program.evaluate: 2,
    Program.write_a_weight: 2,
    Program.change_the_learning_rate: 1,
    Program.save: 2,
    Program.load: 2,
    Program.restart: 1,
}


def run_programs(seeds, folder, muon=False, sharding=None):
    """Return what each program ends with."""
    snapshots = []
    warnings.filterwarnings("ignore", message=".*erases small updates")
    for seed in seeds:
        program = Program(seed, folder / str(seed), muon, sharding)
        actions = random.Random(-seed).choices(list(ODDS), list(ODDS.values()), k=50)
        for done, action in enumerate([*actions, Program._finish]):
            try:
                action(program)
            except Exception as error:
                trail = " ".join(each.__name__ for each in [*actions[:done], action])
                raise AssertionError(f"seed {seed}, {program._options}: {trail}") from error
        snapshots.append(snapshot(program._model, program._optimizer))
    return snapshots


def follow_the_oracle(**arguments):
    run_programs(**arguments)


def compare_shardings(seeds, folder, muon):
    expected, actual = (
        run_programs(seeds, folder / str(flag), muon, {"shard_grads": True, "shard_params": flag})
        for flag in (False, True)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_snapshots(ours, theirs)


@pytest.mark.parametrize("size", [2, *slow(3, 4)])
def test_any_mix_of_habits_follows_adamw(ranks, tmp_path, size):
    ranks.run(size, follow_the_oracle, seeds=range(10 * size, 10 * size + 4), folder=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 4])
def test_any_mix_of_habits_follows_muon(ranks, tmp_path, size):
    ranks.run(size, follow_the_oracle, seeds=range(10 * size, 10 * size + 3), folder=tmp_path, muon=True)


@pytest.mark.parametrize(("size", "muon"), [(2, False), *slow((3, False), (3, True), (4, False))])
def test_any_mix_of_habits_under_shard_params_is_bit_equal_to_shard_grads(ranks, tmp_path, size, muon):
    ranks.run(size, compare_shardings, seeds=range(10 * size, 10 * size + 2), folder=tmp_path, muon=muon)
