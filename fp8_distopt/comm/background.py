"""Runs the later stages of a collective, so that the caller need not wait for the earlier ones.

A *job* waits for collectives, runs kernels and launches further collectives. Jobs run in the order in which
they are given, so each transport still sees one order of launches.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from fp8_distopt.comm.thread import CommThread, ThreadWork
from fp8_distopt.comm.transport import Work
from fp8_distopt.runtime import devices

Job = Callable[[], Work]  # it returns its last collective, without having waited for it


class Background:
    """Runs each job at once, in the caller. That blocks it, unless the waits are only a stream's."""

    def run(self, job: Job) -> Work:
        return job()

    def close(self) -> None:
        pass


class ThreadBackground(Background):
    """For transports that block the host, and that another thread may use."""

    def __init__(self) -> None:
        self._thread: CommThread | None = None

    def run(self, job: Job) -> Work:
        self._thread = self._thread or CommThread("fp8_distopt-background")
        return ThreadWork(self._thread.submit(lambda: job().wait()))

    def close(self) -> None:
        if self._thread is not None:
            self._thread.close()


@dataclass
class _StreamWork:
    device: torch.device
    queued: torch.Event
    last: Work

    def wait(self) -> None:
        stream = devices.current_stream(self.device)
        assert stream is not None
        stream.wait_event(self.queued)
        self.last.wait()


class StreamBackground(Background):
    """Queues each job on a side stream at once. A CUDA graph can capture that."""

    def __init__(self, device: torch.device, purpose: str) -> None:
        self._device, self._purpose = device, purpose

    def run(self, job: Job) -> Work:
        side, current = side_stream(self._device, self._purpose), devices.current_stream(self._device)
        assert current is not None
        side.wait_stream(current)
        with side:
            last = job()
        return _StreamWork(self._device, side.record_event(), last)


@cache
def side_stream(device: torch.device, purpose: str) -> torch.Stream:
    """All engines share it. Its priority is high, since the network idles until its small kernels end."""
    return torch.Stream(device, priority=-1)
