"""Errors that end a run on every rank at the same point, with their exit statuses."""

from signal import Signals

from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.signals import exit_status


class AllRanksError(DistOptError):
    """Raised on every rank, so the ranks can still shut down through a barrier."""

    status = 1


class RefusedError(AllRanksError):
    """The job cannot start in this output directory, which is left unchanged."""

    status = 2


class DivergedError(AllRanksError):
    """The loss or the gradients are no longer finite."""


class StoppedError(AllRanksError):
    def __init__(self, stop: Signals) -> None:
        super().__init__(f"stopped by {stop.name}")
        self.status = exit_status(stop)
