"""The preflight for a cluster: `fp8-distopt doctor` on every rank of a launcher.

A wrong result is reported by rank 0, and the checks go on. After an error or a hang the ranks can no longer
agree, so each one that meets it names the check, and exits.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from fp8_distopt import comm
from fp8_distopt.comm.control import ControlGroup
from fp8_distopt.comm.gloo import INTERFACE_VARIABLE, network_devices
from fp8_distopt.comm.grid import require_divides
from fp8_distopt.comm.store import Members, meet
from fp8_distopt.doctor import checks, collectives, survey, training
from fp8_distopt.doctor.output import print_row, print_section
from fp8_distopt.errors import ConfigError, DistOptError
from fp8_distopt.kernels import resolve_kernels, select_kernels
from fp8_distopt.pretrain.ranks import RankInfo
from fp8_distopt.runtime import devices

_CONNECTING = (
    f"Check that every rank was started, and that MASTER_ADDR and {INTERFACE_VARIABLE} reach all nodes. To "
    "check this machine alone, unset RANK."
)
_NETWORK = (
    "Look for an earlier error on another rank. Otherwise the network between these ranks is at fault: on "
    "NCCL, run again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME and NCCL_IB_HCA."
)
_DEVICE = "Run fp8-distopt doctor on each node alone. If the kernels were only compiling, raise --timeout."
_FILES = "Check that the folder is mounted on every node, and that it answers."


@dataclass(frozen=True)
class Settings:
    device: str | None
    shard_size: int | None
    node_size: int | None
    folder: Path | None
    mib: float | None
    timeout: float

    @property
    def grid(self) -> dict[str, Any]:
        return {"shard_size": self.shard_size, "node_size": self.node_size}


def run(settings: Settings, rank_info: RankInfo) -> int:
    """Connect to the launcher's other ranks, run every check, and return the exit status."""
    require_divides(settings.shard_size or 1, rank_info.world_size)
    with _guard("connecting", _CONNECTING, settings.timeout, rank_info.rank):
        device = _join(settings, rank_info)
    status = check_all(settings, device)
    with _guard("disconnecting", _NETWORK, settings.timeout, rank_info.rank):
        dist.destroy_process_group()
    return status


def check_all(settings: Settings, device: torch.device) -> int:
    """Collective. Run every check on the default group, and return the exit status."""
    with _guard("connecting", _CONNECTING, settings.timeout, dist.get_rank()):
        mesh = comm.connect(None, device, "auto")
        mesh.split(settings.shard_size)
        mesh.use_nodes(settings.node_size, device)
    control, report = mesh.control, _Report(mesh.control, settings.timeout)
    with report.guard("checking the kernels", _DEVICE):
        _compare_machines(control, device)
        failures = checks.run_all(select_kernels("auto", device), device)
        report.title("Kernels")
        first = next((f"{name}: {error}" for name, error in failures.items() if error), None)
        report.row(resolve_kernels("auto", device), "", first)

    nbytes = int((settings.mib or (16 if devices.is_host(device) else 128)) * 2**20)
    for title, members in collectives.collectives_of(mesh, device, nbytes):
        report.title(title)
        for collective in members:
            with report.guard(f"the {collective.name} ({title})", _NETWORK):
                report.row(collective.name, *collectives.measure(collective, control, device))

    report.title("Training")
    for name in training.SETTINGS:
        with report.guard(f'a "{name}" step', _NETWORK):
            report.row(f'a "{name}" step', "", training.check_step(name, control, device, settings.grid))
    if settings.folder is not None:
        with report.guard(f"the save and load in {settings.folder}", _FILES):
            report.row(
                "save and load", *training.check_folder(settings.folder, control, device, settings.grid)
            )
    with report.guard("disconnecting", _NETWORK):
        report.finish(tried_folder=settings.folder is not None)
        mesh.close()
    return 1 if report.failures else 0


class _Report:
    """Prints on rank 0. Every rank counts the failures."""

    def __init__(self, control: ControlGroup, timeout: float) -> None:
        self._control, self._timeout, self.failures = control, timeout, 0

    def guard(self, activity: str, advice: str) -> Any:
        return _guard(activity, advice, self._timeout, self._control.rank)

    def title(self, text: str) -> None:
        if self._control.rank == 0:
            print(text, flush=True)

    def row(self, name: str, details: str, problem: str | None) -> None:
        """Collective."""
        control, text = self._control, f"ok, {details}" if details else "ok"
        if control.all_reduce_max([problem is not None])[0]:
            self.failures += 1
            problems = control.gather_text("" if problem is None else f"{socket.gethostname()}: {problem}")
            if failed := [rank for rank, each in enumerate(problems) if each]:
                text = f"FAILED on {_ranks(failed)}. On {problems[failed[0]]}"
        if control.rank == 0:
            print_row(name, text)

    def finish(self, tried_folder: bool) -> None:
        """Collective, since a launcher kills every rank once one has failed."""
        passed = "All checks passed." + ("" if tried_folder else " Pass --folder to try a checkpoint too.")
        self.title(
            f"\n{self.failures} check(s) FAILED. Do not start the job." if self.failures else f"\n{passed}"
        )
        self._control.all_reduce_max([0])


def _join(settings: Settings, rank_info: RankInfo) -> torch.device:
    """Initialize the default group. The ranks report first, so that none waits for one that cannot join."""
    timeout = timedelta(seconds=2 * settings.timeout)  # the guard comes first, as it says more
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    device, problem = torch.device("cpu"), None
    try:
        kind = devices.parse(settings.device).type if settings.device else devices.default_device_type()
        if (first := store.compare_set("fp8_distopt/device", "", kind).decode()) != kind:
            raise ConfigError(
                f"its device is {kind}, and another rank's is {first}. Check both nodes' drivers."
            )
        device = devices.for_rank(kind, rank_info.local_rank)
        devices.activate(device, rank_info.local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        network_devices(lazy=False)
    except (DistOptError, RuntimeError) as error:
        problem = f"{socket.gethostname()}: {error}"
    meet(Members(tuple(range(size)), rank, timedelta(seconds=0.9 * settings.timeout)), problem, store)
    backend, own_store = devices.collective_backend(device), dist.PrefixStore("default_pg", store)
    dist.init_process_group(backend, store=own_store, rank=rank, world_size=size, timeout=timeout)
    return device


def _compare_machines(control: ControlGroup, device: torch.device) -> None:
    """Collective. Print what rank 0 has, and the ranks that have something else."""
    own = survey.capabilities(device) | {"device": f"{device.type}: {devices.describe(device)}"}
    own |= survey.optional_packages()
    first = json.loads(control.broadcast_text(0, json.dumps(own)))
    differences = {name: value for name, value in own.items() if value != first.get(name)}
    reports = control.gather_text(json.dumps([socket.gethostname(), differences]))
    others: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, report in enumerate(reports):
        for difference in json.loads(report)[1].items():
            others[difference].append(rank)
    if control.rank == 0:
        hosts = {json.loads(report)[0] for report in reports}
        print_section(f"{control.size} rank(s) on {len(hosts)} host(s). Rank 0 has", own)
        if others:
            print("Unlike rank 0")
            for (name, value), ranks in others.items():
                print_row(name, f"{value}, on {_ranks(ranks)}")
            print()


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


@contextmanager
def _guard(activity: str, advice: str, seconds: float, rank: int) -> Iterator[None]:
    """End the process if the block raises or hangs. No exception could interrupt a collective."""
    timer = threading.Timer(seconds, _exit, [rank, f"{activity} did not end within {seconds:g} s. {advice}"])
    timer.daemon = True
    timer.start()
    try:
        yield
    except ConfigError as error:  # it gives its own advice
        _exit(rank, f"{activity} failed. {error}")
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:600]
        _exit(rank, f"{activity} failed ({cause}). {advice}")
    finally:
        timer.cancel()


def _exit(rank: int, message: str) -> NoReturn:
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.write(f"fp8-distopt: error on rank {rank} ({socket.gethostname()}): {message}\n")
        sys.stderr.flush()
    os._exit(1)  # exit handlers would wait for the other ranks
