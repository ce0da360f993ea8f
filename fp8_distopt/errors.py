"""The errors this package raises. Each message names the cause and the mend."""


class DistOptError(Exception):
    """Base class of every error raised on purpose."""


class ConfigError(DistOptError, ValueError):
    """An argument, setting or input file that cannot work."""


class UsageError(DistOptError, RuntimeError):
    """A call that would give a wrong result at this point of the program."""


class RankMismatchError(UsageError):
    """The ranks disagree about something they must share. Raised on every rank."""


class CheckpointError(DistOptError, RuntimeError):
    """A save or a load that failed. Raised on every rank."""


class DamagedCheckpointError(CheckpointError):
    """A file of the checkpoint is missing, or is not as it was written."""
