"""One rank of a contender: a process that does as it is told through a pipe."""

from __future__ import annotations

import os
import signal
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

from fp8_distopt.bench import link, meters
from fp8_distopt.bench.entrants.entrant import Entrant, Settings, Training
from fp8_distopt.bench.tasks import Task
from fp8_distopt.errors import DistOptError
from fp8_distopt.runtime import devices

TIMEOUT = timedelta(minutes=10)  # a peer may compile for minutes


@dataclass(frozen=True)
class Venue:
    """Where the ranks run. On GPUs they take one each, from `device` on."""

    device: torch.device
    ranks: int
    threads: int
    ends: tuple[link.End, link.End] | None = None

    def device_of(self, rank: int) -> torch.device:
        kind, first = self.device.type, self.device.index or 0
        return self.device if devices.is_host(self.device) else torch.device(kind, first + rank)


class Turn(NamedTuple):
    seconds: float
    sent_bytes: float | None


class Seat:
    def __init__(self, venue: Venue, rank: int, folder: Path) -> None:
        self._rank, self._ranks, self._device = rank, venue.ranks, venue.device_of(rank)
        if venue.ends:
            venue.ends[rank].enter()
        interface = link.INTERFACE if venue.ends else "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
        local_rank = str(self._device.index or rank)
        os.environ.update(RANK=str(rank), LOCAL_RANK=local_rank, WORLD_SIZE=str(venue.ranks))
        torch.set_num_threads(venue.threads)
        devices.activate(self._device)
        backend, store = devices.collective_backend(self._device), dist.FileStore(str(folder / "store"))
        dist.init_process_group(backend, store=store, rank=rank, world_size=venue.ranks, timeout=TIMEOUT)
        self._idle_bytes = meters.bytes_held(self._device)
        self._trainings: dict[int, Training] = {}

    def build(self, slot: int, entrant: Entrant, task: Task, settings: Settings) -> None:
        self._batches = [task.batch(number).to(self._device) for number in range(self._ranks)]
        self._trainings[slot] = entrant.build(task, self._device, **settings)

    def train(self, slot: int, steps: int) -> list[tuple[float, float]]:
        """Each step's loss and norm. Batches go round, so a loss falls only if the ranks share gradients."""
        training, history = self._trainings[slot], []
        for step in range(steps):
            loss, norm = training.iterate(self._batches[(self._rank + step) % self._ranks])
            history.append((loss.item(), float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)))
        training.settle()
        return history

    def turn(self, slot: int, iterations: int) -> Turn:
        """An untimed iteration leads, so each timed one waits for what the one before has left in flight."""
        training, batch, device = self._trainings[slot], self._batches[self._rank], self._device
        dist.barrier()
        sent_before = meters.bytes_sent(device)
        training.iterate(batch)
        devices.synchronize(device)
        start = time.perf_counter()
        for _ in range(iterations):
            training.iterate(batch)
        devices.synchronize(device)
        seconds = time.perf_counter() - start
        training.settle()
        dist.barrier()
        sent = meters.growth(sent_before, meters.bytes_sent(device))
        return Turn(seconds / iterations, None if sent is None else sent / (iterations + 1))

    def peak_bytes(self) -> int | None:
        """Above the idle process, which has imported torch and joined the group."""
        return meters.growth(self._idle_bytes, meters.bytes_held(self._device, peak=True))


def serve(venue: Venue, rank: int, folder: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its ranks
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed rank would leave behind
    with open(folder / f"{rank}.log", "wb") as log:  # peers are talkative
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        seat = Seat(venue, rank, folder)
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(seat, method)(*arguments)))
    except Exception as error:
        kind = "" if isinstance(error, DistOptError) else f"{type(error).__name__}: "
        pipe.send((kind + " ".join(str(error).split())[:300], None))
    finally:
        os._exit(1)  # exit handlers would wait for the other ranks
