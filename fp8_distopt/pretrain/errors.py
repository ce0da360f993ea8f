"""The ways a run ends early on every rank at the same point."""

from signal import Signals

from fp8_distopt.errors import DistOptError
from fp8_distopt.pretrain.signals import status_of


class JointError(DistOptError):
    status = 1


class RefusedError(JointError):
    """The job cannot run in this folder. Nothing in it was changed."""

    status = 2


class DivergedError(JointError):
    """Training cannot go on."""


class StoppedError(JointError):
    def __init__(self, stop: Signals) -> None:
        super().__init__(f"stopped by {stop.name}")
        self.status = status_of(stop)
