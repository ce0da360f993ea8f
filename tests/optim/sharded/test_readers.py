"""Ranks that stop reading at different times, and then run collectives of their own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fp8_distopt as fd
from fp8_distopt.optim.sharded.readers import read_timeout
from tests.optim.sharded.twins import Lm, assert_twins_agree, build, tokens, train
from tests.oracle import rank


def uneven_reads():
    def program(model, optimizer):
        with torch.no_grad():
            total = sum((model(tokens(number)).sum() for number in range(2 * rank())), torch.zeros(()))
        optimizer.wait_for_readers()
        dist.all_reduce(total)
        return [total, *train(model, optimizer, steps=1)]

    assert_twins_agree(program)


def test_wait_for_readers_serves_the_ranks_that_read_longer(ranks):
    ranks.run(2, uneven_reads)


def lone_read():
    model, optimizer = build(shard_params=True)
    if rank() == 0:
        with read_timeout(model.parameters(), 0.2), pytest.raises(fd.RankMismatchError, match=r"0\.2 s"):
            model.state_dict()
    dist.barrier()
    optimizer.wait_for_readers()
    train(model, optimizer, steps=1)


def test_a_read_can_have_a_timeout(ranks):
    ranks.run(2, lone_read)


def tied_entries():
    def make(seed):
        model = Lm(seed, depth=2)
        model.head = nn.Linear(*model.embedding.weight.shape[::-1], bias=False)
        model.head.weight = model.embedding.weight
        return model

    model, optimizer = build(make=make, shard_params=True)
    before = model.state_dict()
    train(model, optimizer, steps=1)
    after = model.state_dict()
    for state in (before, after):
        assert state["head.weight"].data_ptr() == state["embedding.weight"].data_ptr()
    assert not torch.equal(before["head.weight"], after["head.weight"])


def test_tied_weights_stay_tied_in_a_state_dict(ranks):
    ranks.run(2, tied_entries)
