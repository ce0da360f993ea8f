"""How long a rank waits for the others, and what it says when they do not come."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.transport import TimedWork, Work
from fp8_distopt.runtime import devices

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 20.0


class Patience:
    """Whether to wait for a round, and so for ranks that may be waiting for this one.

    Waiting on a stream never blocks the host.
    """

    def __init__(self, control: ControlGroup, device: torch.device) -> None:
        self._control, self._blocks = control, devices.is_host(device) or devices.stages_collectives(device)
        self.lost = False

    def __call__(self, work: Work | None = None) -> bool:
        if self._blocks:
            was_lost = self.lost
            ends_within = work.ends_within if isinstance(work, TimedWork) else self._control.wait_for_pending
            self.lost = not ends_within(0 if was_lost else PATIENCE_SECONDS)
            if self.lost and not was_lost:
                logger.warning(
                    "Other ranks have not caught up with a backward after %g s. Gradients are kept aside "
                    "until they do, or until step(), which takes memory and may change the order of sums.",
                    PATIENCE_SECONDS,
                )
        return not self.lost


@contextmanager
def reminding(call: str) -> Iterator[None]:
    message = "%s has waited %g s for the other ranks. Every rank must call it."
    reminder = threading.Timer(PATIENCE_SECONDS, logger.warning, (message, call, PATIENCE_SECONDS))
    reminder.daemon = True
    reminder.start()
    try:
        yield
    finally:
        reminder.cancel()
