"""Supervision of local ranks: all exit when one fails, and none outlives the parent process.

torch's elastic launcher is not used: it waits 30 seconds for a hung rank, prints a traceback for each
failure, and leaves ranks running when it is killed. This module does not import torch, so that a new rank
handles signals from its first moments.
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
from fp8_distopt.pretrain.console import print_error

START_METHOD = "spawn"  # a forked child cannot use CUDA after its parent has queried it


def supervise(run_rank: Callable[[int], int], nproc: int) -> int:
    """Call `run_rank(rank)` in `nproc` processes, and return the job's exit status.

    The first stop signal is forwarded to the ranks, and the second kills them.
    """
    context = multiprocessing.get_context(START_METHOD)
    program = pickle.dumps(run_rank)  # unpickling it imports torch
    ranks: list[BaseProcess] = []
    killed = threading.Event()

    def send(number: signal.Signals) -> None:
        for process in ranks:
            with suppress(ProcessLookupError):
                if process.pid is not None and not wait([process.sentinel], 0):
                    os.kill(process.pid, number)

    def kill_all(_: signal.Signals) -> None:
        killed.set()
        send(signal.SIGKILL)

    with signals.handling(on_first=send, on_second=kill_all):
        try:
            resource_tracker.ensure_running()  # starting it later would unblock the signals
            with signals.blocked():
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
        return _exit_status(failures, signals.received() if killed.is_set() else None)


def _wait_for_failures(ranks: Sequence[BaseProcess]) -> dict[int, int]:
    """Return the exit codes of the first ranks to fail, or nothing once all have succeeded."""
    running = list(ranks)
    while running:
        ended = wait([process.sentinel for process in running])
        for process in [process for process in running if process.sentinel in ended]:
            process.join()
            running.remove(process)
        if failures := {rank: code for rank, process in enumerate(ranks) if (code := process.exitcode)}:
            return failures
    return {}


def _exit_status(failures: Mapping[int, int], killed_by: signal.Signals | None) -> int:
    """Return the job's exit status, and report ranks that a signal ended. Others print their own error."""
    if not failures:
        return 0
    for stop in signals.STOP_SIGNALS:
        if stop == killed_by or {signals.exit_status(stop), -stop} & set(failures.values()):
            print_error(f"stopped by {stop.name}", after_progress_bar=True)
            return signals.exit_status(stop)
    for rank, code in failures.items():
        if code < 0:
            message = f"error: rank {rank} was killed by signal {-code} ({signal.strsignal(-code)})"
            print_error(message, after_progress_bar=True)
            return 1
    return max(failures.values())


def _rank_main(program: bytes, rank: int) -> None:
    threading.Thread(target=_die_with_parent, name="fp8_distopt-parent", daemon=True).start()
    # A terminal's Ctrl-C reaches a rank both directly and forwarded, so only the parent counts signals.
    with signals.handling(on_first=signals.exit_silently, on_second=signals.ignore):
        status = pickle.loads(program)(rank)
    sys.exit(status)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
