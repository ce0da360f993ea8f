"""The exceptions of this package. Each message names the cause, then the fix."""


class DistOptError(Exception):
    """Base class of every exception that this package raises deliberately."""


class ConfigError(DistOptError, ValueError):
    """An invalid argument, setting or input file."""


class UsageError(DistOptError, RuntimeError):
    """A call that would give a wrong result at this point in the program."""


class RankMismatchError(UsageError):
    """The ranks differ in something that must be identical on all of them. Raised on every rank."""


class CheckpointError(DistOptError, RuntimeError):
    """A checkpoint could not be saved or loaded. Raised on every rank."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint file is missing, truncated or modified."""
