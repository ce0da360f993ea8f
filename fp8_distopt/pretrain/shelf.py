"""The folder of a run's checkpoints. Only the first rank lists or tidies it."""

import itertools
import re
from pathlib import Path

from fp8_distopt.checkpoint.folder import remove, remove_leftovers
from fp8_distopt.pretrain.console import complain
from fp8_distopt.pretrain.output import CHECKPOINTS_FOLDER

_NAME = re.compile(r"step-([1-9][0-9]*)")


class Shelf:
    def __init__(self, out: Path) -> None:
        self.folder = out / CHECKPOINTS_FOLDER

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first. A checkpoint under any other name is the user's, and is left alone."""
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def prepare(self) -> None:
        self.folder.mkdir(exist_ok=True)
        remove_leftovers(self.folder)

    def prune(self, keep: int) -> None:
        for step in self.steps()[keep:] if keep else []:
            try:
                remove(self.path(step))
            except OSError as error:  # no reason to end a run
                complain(f"WARNING: cannot remove {self.path(step)}: {error}")

    def set_aside_damaged(self, step: int) -> Path:
        """Out of the way of pruning, and of the save that will take this step's name."""
        names = (self.folder / f"damaged-{number}-step-{step}" for number in itertools.count(1))
        return self.path(step).rename(next(name for name in names if not name.exists()))
