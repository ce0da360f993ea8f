"""What the launcher's environment variables say about this node."""

import os
import re

# Each launcher's variables for the number of ranks on this node, and for this rank's place among them.
_LAUNCHERS = (
    ("LOCAL_WORLD_SIZE", "LOCAL_RANK"),  # torchrun, Accelerate
    ("LOCAL_SIZE", "LOCAL_RANK"),  # DeepSpeed
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MPI_LOCALNRANKS", "MPI_LOCALRANKID"),  # MPICH, Intel MPI
    ("SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"),  # as "8(x4)"
)


def place_on_node(job_size: int) -> tuple[int, str | None] | None:
    """Return the number of ranks on this node and this rank's place, or None if no launcher has set them."""
    has_spawned = 0 < task_count() < job_size  # each task has started several ranks, and counts only itself
    known = [pair for pair in _LAUNCHERS if not has_spawned or pair[1] == "LOCAL_RANK"]
    return next(((count, os.environ.get(place)) for name, place in known if (count := _count(name))), None)


def task_count() -> int:
    """Return how many processes `srun` or `mpirun` has started, or 0."""
    return _count("OMPI_COMM_WORLD_SIZE") or _count("PMI_SIZE") or _count("SLURM_STEP_NUM_TASKS")


def _count(name: str) -> int:
    found = re.match(r"\d{1,9}", os.environ.get(name, ""))
    return int(found[0]) if found else 0
