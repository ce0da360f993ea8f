"""Local ranks that end together, and never outlive the process that started them.

Torch's launcher would kill ranks that take over 30 seconds to save, and wait as long for one that hangs.
This module imports no torch, so a new rank heeds signals from its first moments.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from fp8_distopt.pretrain import signals
from fp8_distopt.pretrain.console import complain, end_progress_line

START_METHOD = "spawn"  # a fork cannot use CUDA once its parent has looked for it


def supervise(run_rank: Callable[[int], int], nproc: int) -> int:
    """Calls `run_rank(rank)` in `nproc` processes, and returns the exit status of the whole."""
    context = multiprocessing.get_context(START_METHOD)
    program = pickle.dumps(run_rank)  # unpickling it imports torch
    ranks: list[BaseProcess] = []
    insisted = threading.Event()

    def send(number: signal.Signals) -> None:
        for process in ranks:
            with suppress(ProcessLookupError):
                if process.pid is not None and not wait([process.sentinel], 0):
                    os.kill(process.pid, number)

    def insist(_: signal.Signals) -> None:
        insisted.set()
        send(signal.SIGKILL)

    with signals.watching(on_first=send, on_second=insist):
        try:
            resource_tracker.ensure_running()  # its own start would let the signals through
            with signals.held_back():
                for rank in range(nproc):
                    process = context.Process(target=_rank_main, args=(program, rank))  # type: ignore[attr-defined]
                    process.start()
                    ranks.append(process)
            if early := signals.received():
                send(early)
            failures = _wait_for_failures(ranks)
        finally:
            send(signal.SIGKILL)
            for process in ranks:
                process.join()
        return _conclude(failures, signals.received() if insisted.is_set() else None)


def _wait_for_failures(ranks: Sequence[BaseProcess]) -> dict[int, int]:
    """The exit codes of the first ranks to fail. Empty once all have succeeded."""
    running = list(ranks)
    while running:
        ended = wait([process.sentinel for process in running])
        for process in [process for process in running if process.sentinel in ended]:
            process.join()
            running.remove(process)
        if failures := {rank: code for rank, process in enumerate(ranks) if (code := process.exitcode)}:
            return failures
    return {}


def _conclude(failures: Mapping[int, int], forced_by: signal.Signals | None) -> int:
    """A rank that exits with an error has said why. One that a signal ended has not."""
    if not failures:
        return 0
    for stop in signals.STOP_SIGNALS:
        if stop == forced_by or {signals.status_of(stop), -stop} & set(failures.values()):
            end_progress_line()
            complain(f"stopped by {stop.name}")
            return signals.status_of(stop)
    for rank, code in failures.items():
        if code < 0:
            end_progress_line()
            complain(f"error: rank {rank} was killed by signal {-code} ({signal.strsignal(-code)})")
            return 1
    return max(failures.values())


def _rank_main(program: bytes, rank: int) -> None:
    threading.Thread(target=_die_with_parent, name="fp8_distopt-parent", daemon=True).start()
    # Only the supervisor counts signals: a terminal's Ctrl-C reaches a rank directly and through it.
    with signals.watching(on_first=signals.end_silently, on_second=signals.ignore):
        status = pickle.loads(program)(rank)
    sys.exit(status)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
