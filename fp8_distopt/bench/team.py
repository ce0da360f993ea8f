"""Fresh rank processes for one contender, so that no peer's patches, threads or memory touch another."""

from __future__ import annotations

import multiprocessing
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from fp8_distopt.bench.seat import TIMEOUT, Venue, serve
from fp8_distopt.errors import DistOptError


class TeamError(DistOptError):
    """A contender has failed, and its ranks are gone."""


class Team:
    def __init__(self, venue: Venue) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="fp8-distopt-bench-")
        self._ranks: dict[Connection, BaseProcess] = {}
        context = multiprocessing.get_context("spawn")
        for rank in range(venue.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(venue, rank, Path(self._folder.name), theirs))
            process.start()
            theirs.close()
            self._ranks[ours] = process

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """A method of each rank's `Seat`."""
        pipes, answers = list(self._ranks), dict[Any, Any]()
        for pipe in pipes:
            with suppress(OSError):  # its last words say more
                pipe.send((method, arguments))
        while waiting := [pipe for pipe in pipes if pipe not in answers]:
            ready = wait(waiting, TIMEOUT.total_seconds())
            failure = None if ready else f"no answer within {TIMEOUT.total_seconds():g} seconds"
            for pipe in (pipe for pipe in waiting if pipe in ready and not failure):
                try:
                    failure, answers[pipe] = pipe.recv()
                except (EOFError, OSError):
                    failure = self._describe_death(pipes.index(pipe), self._ranks[pipe])
            if failure:
                self.close()
                raise TeamError(failure)
        return [answers[pipe] for pipe in pipes]

    def close(self) -> None:
        for process in self._ranks.values():
            process.kill()
        for pipe, process in self._ranks.items():
            process.join()
            pipe.close()
        self._ranks = {}
        self._folder.cleanup()

    def _describe_death(self, rank: int, process: BaseProcess) -> str:
        process.join(5)
        log = Path(self._folder.name, f"{rank}.log")
        last_line = log.read_text(errors="replace").strip().splitlines()[-1:] if log.exists() else []
        return ": ".join([f"rank {rank} ended with status {process.exitcode}", *last_line])
