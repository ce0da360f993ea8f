"""Learns the order in which the model reads its buckets, so that the next ones can be gathered ahead.

It compares no whole traces. It only remembers which bucket was read for the first time after which, so a
model that changes its path costs a wasted gather, and then has taught the new order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fp8_distopt.runtime import torch_private

LOOKAHEAD = 2  # reads


class _Read(NamedTuple):
    """The two flags tell training, evaluation, backward and its recomputation apart."""

    bucket: int | None  # None stands for the start of a pass
    in_backward: bool = False
    with_grad: bool = False


class ReadOrder:
    def __init__(self) -> None:
        self._next: dict[_Read, _Read] = {}
        self._seen: set[_Read] = set()  # in this forward or backward pass
        self._newest = self._position = _Read(None)

    def record(self, bucket: int, was_gathered: bool) -> None:
        """Note a read. One that needed a gather sets the position, as in the passes of a generation loop."""
        read = _Read(bucket, torch_private.current_backward_id() != -1, torch.is_grad_enabled())
        if read.in_backward != self._newest.in_backward:
            self.begin_pass(read.in_backward)
        if read not in self._seen:
            self._seen.add(read)
            self._next[self._newest] = self._newest = self._position = read
        elif was_gathered:
            self._position = read

    def begin_pass(self, in_backward: bool = False) -> None:
        self._seen.clear()
        self._newest = self._position = _Read(None, in_backward)

    def upcoming(self) -> Iterator[int]:
        """Yield the buckets that are expected next."""
        read: _Read | None = self._position
        for _ in range(LOOKAHEAD):
            if read is None or (read := self._next.get(read)) is None or read.bucket is None:
                return
            yield read.bucket
