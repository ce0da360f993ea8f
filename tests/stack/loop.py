"""Runs Megatron-LM's own training loop from command-line flags. It needs `megatron.training`."""

import pkgutil
from typing import Any, NamedTuple

import pytest

# A later flag overrides an earlier one.
BASE_FLAGS = """
    --num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4 --init-method-std 0.1
    --seq-length 32 --max-position-embeddings 32 --position-embedding-type rope
    --tokenizer-type NullTokenizer --vocab-size 64 --make-vocab-size-divisible-by 64
    --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --eval-interval 3 --eval-iters 1
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-decay-iters 10 --weight-decay 0.1 --clip-grad 0.5
    --bf16 --use-distributed-optimizer --hidden-dropout 0 --attention-dropout 0 --log-interval 1
    --num-workers 0 --distributed-backend gloo --no-masked-softmax-fusion --no-rope-fusion
    --no-save-rng --no-load-rng --no-one-logger
"""
OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
LOCAL_LAYERS = "--transformer-impl local --no-persist-layer-norm"


class Run(NamedTuple):
    """The first three are keyed by iteration, from 1. A skipped step may have no norm."""

    losses: dict[int, float]
    norms: dict[int, float | None]
    skipped: list[int]
    extras: list[Any]  # for each rank; see `pretrain`


def pretrain(forks, size, side, flags="", *, setup=None, without="", **keywords):
    """Train on `size` ranks of a `ForkServer`, under "ours" or "megatron". The keywords go to `install()`.

    `setup` is a module-level function or a partial of one. Each rank calls it just before Megatron parses the
    flags. If it returns a function, that is called as `f(model_chunks, optimizer)` after training, and its
    results are `Run.extras`. `without` names base flags that take no value, to leave out.
    """
    base = [flag for flag in BASE_FLAGS.split() if flag not in without.split()]
    job = {"side": side, "flags": base + flags.split(), "setup": setup, "keywords": keywords}
    ranks = forks.run(size, Imported("tests.stack.pretrain:run"), **job)
    losses, norms, skipped, _ = next(rank for rank in ranks if rank[0])
    return Run(losses, norms, skipped, [rank[3] for rank in ranks])


def assert_agree(actual, expected, loss=2e-3, norm=1e-2):
    """Compare two runs, step by step."""
    assert actual.skipped == expected.skipped
    assert actual.losses == pytest.approx(expected.losses, rel=loss)
    assert actual.norms == pytest.approx(expected.norms, rel=norm)


class Imported:
    """Unpickles as the named function, so that only the server imports its module."""

    def __init__(self, name):
        self._name = name

    def __reduce__(self):
        return pkgutil.resolve_name, (self._name,)
