"""The collective calls that ranks rendezvous for, and how long a rank waits for the others."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

import torch

from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.transport import TimedWork, Work
from fp8_distopt.runtime import devices

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20.0


class CollectiveCall(Enum):
    """The public call that a rank is making. Ranks that make different ones get an error, not a hang."""

    STEP = "step()"
    EARLY_SYNC = "grad_sync(), grad_norm() or clip_grad_norm()"
    LAST_NORM = "grad_norm() with no backward since the last step"
    REBUILD = "add_param_group(), or the step() after unfreezing a parameter"
    FULL_STATE = "full_state()"
    FULL_STATE_DICT = "full_state_dict()"
    LOAD_STATE_DICT = "load_state_dict()"
    CHECK_REPLICAS = "check_replicas()"
    SAVE = "save_checkpoint()"
    LOAD = "load_checkpoint()"


class ReduceTimeout:
    """Timeout policy for gradient reduce-scatters.

    A rank that blocks on a reduction can deadlock with a rank that ran fewer backward passes, so such waits
    are bounded. Waiting on a GPU stream never blocks the host, and needs no bound.
    """

    def __init__(self, control: ControlGroup, device: torch.device) -> None:
        self._control, self._blocks = control, devices.is_host(device) or devices.stages_collectives(device)
        self.expired = False

    def wait_with_timeout(self, work: Work | None = None) -> bool:
        """Block until the other ranks join, and return whether they did. After a timeout it only polls."""
        if self._blocks:
            had_expired = self.expired
            ends_within = work.ends_within if isinstance(work, TimedWork) else self._control.wait_for_pending
            self.expired = not ends_within(0 if had_expired else TIMEOUT_SECONDS)
            if self.expired and not had_expired:
                logger.warning(
                    "Other ranks have not caught up with a backward after %g s. New gradients go into "
                    "temporary buffers until they do. That uses memory, and may change the order of sums.",
                    TIMEOUT_SECONDS,
                )
        return not self.expired


@contextmanager
def warn_if_slow(call: CollectiveCall) -> Iterator[None]:
    message = "%s has waited %g s for the other ranks. Every rank must call it."
    timer = threading.Timer(TIMEOUT_SECONDS, logger.warning, (message, call.value, TIMEOUT_SECONDS))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
