"""Counts the bytes that training steps send, by the optimizer's own report and by the operating system."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fp8_distopt.bench.workers import bytes_sent
from fp8_distopt.optim.buffers.gather_costs import gathered_per_step
from fp8_distopt.optim.buffers.wire import gradient_bytes
from fp8_distopt.optim.optimizer import DistributedOptimizer


class Traffic:
    """Means over all steps. A bucket counts whole, although a rank does not send the part that it keeps.

    Under `shard_params` the weights' figure is an upper bound, as in the memory report.
    """

    def __init__(self, ranks: int, backwards: int, device: torch.device) -> None:
        """`backwards` run in each step, all but the last under `no_sync`."""
        self._ranks, self._backwards, self._device, self._steps = ranks, backwards, device, 0
        self._gradients = self._weights = self._written = 0.0

    @contextmanager
    def step(self, optimizer: DistributedOptimizer) -> Iterator[None]:
        before = bytes_sent(self._device)
        yield
        optimizer.wait_for_params()
        after, state = bytes_sent(self._device), optimizer._engine.state
        if before is not None and after is not None:
            self._written += (after - before) / optimizer.memory_report()["parameters"]
        changes, gradients, in_fp8 = state.param_sync.changes, 0, 0
        weights = 0 if changes is None else -changes.count_bytes().saved
        for bucket, wire_plan in zip(state.buffer.buckets, state.buffer.wire_plans, strict=True):
            if bucket.key.fp8_format is not None:
                reductions = self._backwards if bucket.grads is None else 1
                gradients += reductions * gradient_bytes(bucket.formats, bucket.plan, wire_plan)
                weights += gathered_per_step(bucket.weights, self._backwards)
                in_fp8 += sum(placement.numel for placement in bucket.plan.placements)
        self._gradients += gradients / in_fp8
        self._weights += weights / in_fp8
        self._steps += 1

    def __str__(self) -> str:
        gradients, weights = self._gradients / self._steps, self._weights / self._steps
        text = (
            f"{gradients + weights:.3f} per FP8 parameter ({gradients:.3f} gradients, {weights:.3f} weights)"
        )
        if self._written:
            written = self._written / self._steps * self._ranks / (self._ranks - 1)
            text += f"; {written:.3f} per parameter of any dtype, by Linux's count of all messages"
        return text
