"""The message by which the ranks of a shard group agree on their next collective. See `gather_sync.py`."""

import logging
import time
import weakref
from enum import Enum
from itertools import compress
from typing import NamedTuple

from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.errors import RankMismatchError
from fp8_distopt.runtime.profiler import profile_range

logger = logging.getLogger(__name__)

WARNING_SECONDS = 20.0

_ADVICE = (
    "Under shard_params, reading a weight is collective: forward, generate() and state_dict() must run on "
    "every rank. To let one rank read alone, enter optimizer.gathered_params() on all of them first."
)


class Waiting(Enum):
    """What a rank makes an exchange for."""

    READ = "a weight"
    WRITE = "the other ranks to edit a weight too"
    REDUCE_SCATTER = "a reduce-scatter of gradients"
    RENDEZVOUS = "a collective call of the optimizer"


class Message(NamedTuple):
    """One rank's part of an exchange. The reply has the largest of each number, and the union of each set."""

    waiting: set[Waiting]
    demand: int  # the number of a bucket, or -1
    prefetch: int
    read: set[int]


class Exchange:
    def __init__(self, control: ControlGroup, buckets: int) -> None:
        self._control, self._buckets = control, buckets
        self._is_unanswered = False
        weakref.finalize(self, control.close)

    def run(self, own: Message, what: str, seconds: float) -> Message:
        """Collective. `what` says what this rank is waiting for, and `seconds` for how long it may."""
        flags = [each in own.waiting for each in Waiting] + [n in own.read for n in range(self._buckets)]
        self._control.start_all_reduce_max([own.demand, own.prefetch, *flags])
        self._is_unanswered = True
        return self._reply(what, seconds)

    def late_reply(self, what: str, seconds: float) -> Message | None:
        """Finish an exchange that an error has interrupted. The other ranks will act on its reply."""
        return self._reply(what, seconds) if self._is_unanswered else None

    def _reply(self, what: str, seconds: float) -> Message:
        began = time.monotonic()
        try:
            with profile_range("agree on the next collective"):
                reply = self._control.result_within(min(seconds, WARNING_SECONDS))
                if isinstance(reply, str) and WARNING_SECONDS <= time.monotonic() - began < seconds:
                    logger.warning("This rank has waited %g s for %s. %s", WARNING_SECONDS, what, _ADVICE)
                    reply = self._control.result_within(seconds - WARNING_SECONDS)
        except RuntimeError as error:  # gloo's, after the process group's timeout or the end of a peer
            raise RankMismatchError(
                f"This rank waited for {what}, but other ranks have ended, or did not join it within the "
                f"process group's timeout. Look for an earlier error on them. {_ADVICE}"
            ) from error
        if isinstance(reply, str):
            raise RankMismatchError(
                f"This rank waited for {what}, but others did not, and {reply}. {_ADVICE}"
            )
        self._is_unanswered = False
        demand, prefetch, *flags = reply
        read = compress(range(self._buckets), flags[len(Waiting) :])
        return Message(set(compress(Waiting, flags)), demand, prefetch, set(read))
