"""Starting ranks, or joining those that torchrun started."""

import os
import re
import socket
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist

from fp8_distopt.errors import ConfigError, DistOptError
from fp8_distopt.pretrain import signals
from fp8_distopt.pretrain.console import complain, end_progress_line
from fp8_distopt.pretrain.errors import JointError, StoppedError
from fp8_distopt.pretrain.job import AnyJob
from fp8_distopt.pretrain.ranks import Placement
from fp8_distopt.pretrain.supervisor import supervise
from fp8_distopt.runtime import devices

_LOOPBACK = "127.0.0.1"
# Gloo raises plain RuntimeErrors, which begin with a place in its source.
_GLOO_FAILURE = re.compile(r"\[[^\]]*gloo[^\]]*:\d+\] *([^\n]*?)(\. |$)|Application timeout", re.MULTILINE)

Job = TypeVar("Job", bound=AnyJob)
Work = Callable[[Job, Placement, torch.device], None]  # what every rank does; it must pickle


def launch(job: Job, nproc: int | None, work: Work[Job]) -> int:
    """Run the job to its end, and return the exit status."""
    with signals.watching():
        if placement := Placement.from_environment():
            if nproc is not None and str(nproc) != os.environ.get("LOCAL_WORLD_SIZE"):
                raise ConfigError(
                    f"--nproc {nproc} contradicts the launcher that started this rank; leave it out"
                )
            job.check(placement)
            return _join_and_run(job, placement, work)

        nproc = nproc or 1
        job.check(Placement(world_size=nproc, local_rank=nproc - 1))
        if nproc > 1:
            return _start_ranks(job, nproc, work)
        device = job.device(0)
        devices.activate(device)
        return _run_work(work, job, Placement(), device, supervised=False)


def _start_ranks(job: Job, nproc: int, work: Work[Job]) -> int:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // nproc)))
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):  # else gloo listens wherever the host's name points
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return supervise(partial(_run_own_rank, job, work, nproc, store.port), nproc)


def _run_own_rank(job: Job, work: Work[Job], nproc: int, port: int, rank: int) -> int:
    return _join_and_run(job, Placement(rank, nproc, rank), work, supervisors_port=port)


def _join_and_run(
    job: Job, placement: Placement, work: Work[Job], supervisors_port: int | None = None
) -> int:
    timeout = timedelta(seconds=job.config.timeout)
    try:
        device = job.device(placement.local_rank)
        local_ranks = placement.world_size if supervisors_port else os.environ.get("LOCAL_WORLD_SIZE", "1")
        devices.activate(device, placement.local_rank, int(local_ranks))
        dist.init_process_group(
            devices.collective_backend(device),
            store=dist.TCPStore(_LOOPBACK, supervisors_port, timeout=timeout) if supervisors_port else None,
            rank=placement.rank,
            world_size=placement.world_size,
            timeout=timeout,
        )
        status = _run_work(work, job, placement, device, supervised=supervisors_port is not None)
        # A launcher ends every rank once one has failed, so none leaves before the files are written.
        dist.barrier()
        dist.destroy_process_group()
    except Exception as error:
        _fail_alone(placement.rank, _explain(error, job))
    return status


def _run_work(work: Work[Job], job: Job, placement: Placement, device: torch.device, supervised: bool) -> int:
    """The status of an end that all ranks reach together."""
    speaks = placement.local_rank == 0
    try:
        work(job, placement, device)
    except StoppedError as stop:
        if speaks and not supervised:
            complain(str(stop))
        return stop.status
    except JointError as error:
        if _GLOO_FAILURE.search(str(error)):  # a rank was lost inside a save or a load
            raise
        if speaks:
            complain(f"error: {error}")
        return error.status
    return 0


def _explain(error: Exception, job: AnyJob) -> str:
    gloo = _GLOO_FAILURE.search(str(error))
    if gloo or isinstance(error, dist.DistError):
        cause = (gloo and gloo[1]) or str(error).partition("\n")[0]
        return (
            f"another rank has died, or gave no answer within timeout={job.config.timeout:g} seconds "
            f"({cause}); start the job again, with a longer timeout if that rank was only slow"
        )
    return str(error) if isinstance(error, DistOptError | OSError) else f"\n{traceback.format_exc()}"


def _fail_alone(rank: int, explanation: str) -> NoReturn:
    end_progress_line()
    complain(f"error on rank {rank}: {explanation}")
    os._exit(1)  # exit handlers would wait for the other ranks once more
