"""Starting ranks, or joining those that torchrun started."""

import logging
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from fp8_distopt import devices
from fp8_distopt.errors import ConfigError, DistOptError
from fp8_distopt.pretrain.job import Job
from fp8_distopt.pretrain.loop import DivergedError, train
from fp8_distopt.pretrain.ranks import Placement

_LOOPBACK = "127.0.0.1"

Work = Callable[[Job, Placement, torch.device], None]  # what every rank does; it must pickle


def launch(job: Job, nproc: int | None, work: Work = train) -> int:
    """Run the job to its end, and return the exit status."""
    if placement := Placement.from_environment():
        if nproc is not None and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
            raise ConfigError(
                f"--nproc {nproc} contradicts the launcher that started this rank; leave it out"
            )
        job.check(placement)
        return _join(job, placement, work)

    nproc = nproc or 1
    job.check(Placement(world_size=nproc, local_rank=nproc - 1))
    if nproc > 1:
        return _start_ranks(job, nproc, work)
    device = job.device(0)
    devices.activate(device)
    work(job, Placement(), device)
    return 0


def _join(job: Job, placement: Placement, work: Work) -> int:
    device = job.device(placement.local_rank)
    devices.activate(device)
    dist.init_process_group(devices.collective_backend(device))
    status = 0
    try:
        work(job, placement, device)
    except DivergedError as error:
        status = 1
        if placement.rank == 0:
            _complain(f"error: {error}")
    # A launcher ends every rank once one has failed, so none leaves before the first has written its files.
    dist.barrier()
    dist.destroy_process_group()
    return status


def _start_ranks(job: Job, nproc: int, work: Work) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):  # else gloo listens wherever the host's name points
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    # Ranks report their own errors. The launcher would bury them under its own tracebacks.
    logging.disable(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory(prefix="fp8-distopt-") as log_folder:
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=nproc,
                run_id="fp8-distopt",
                rdzv_backend="c10d",
                rdzv_endpoint=f"{_LOOPBACK}:0",  # the system picks a free port
                rdzv_configs={"is_host": True},
                local_addr=_LOOPBACK,
                max_restarts=0,
                logs_specs=DefaultLogsSpecs(log_folder),
            )
            # The job travels as an object: the launcher would expand `$` in arguments that are strings.
            elastic_launch(config, _run_own_rank)(job, work)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            _complain(f"error: rank {rank} was killed by {failure.signal_name()}")
        return 1
    except SignalException as stop:
        print(file=sys.stderr)
        _complain(f"stopped by {stop.sigval.name}")
        return 128 + stop.sigval
    finally:
        logging.disable(logging.NOTSET)
    return 0


def _run_own_rank(job: Job, work: Work) -> None:
    # Python's handler cannot run while a collective blocks. Torch also sends SIGINT when the launcher dies.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    placement = Placement.from_environment()
    assert placement is not None
    try:
        status = _join(job, placement, work)
    except (DistOptError, OSError) as error:
        _complain(f"error on rank {placement.rank}: {error}")
        status = 1
    except Exception:
        _complain(f"error on rank {placement.rank}:\n{traceback.format_exc()}")
        status = 1
    if status:
        sys.exit(status)


def _complain(message: str) -> None:
    print(f"fp8-distopt: {message}", file=sys.stderr, flush=True)
