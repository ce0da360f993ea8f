"""How a run begins: from the newest sound checkpoint in its folder, afresh, or not at all."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fp8_distopt.errors import CheckpointError, DamagedCheckpointError
from fp8_distopt.pretrain import console, output
from fp8_distopt.pretrain.changes import (
    Change,
    Description,
    describe_mends,
    find_obstacles,
    list_changes,
)
from fp8_distopt.pretrain.errors import JointError, RefusedError
from fp8_distopt.pretrain.job import AnyJob, Workload
from fp8_distopt.pretrain.peers import Peers
from fp8_distopt.pretrain.progress import Progress
from fp8_distopt.pretrain.shelf import Shelf

_AFRESH = "start afresh with resume=false or another --out"


def begin(job: AnyJob, workload: Workload, run: Description, peers: Peers) -> Progress:
    """Collective. Until a checkpoint has loaded, or a new run is decided on, no file is touched."""
    shelf = Shelf(job.out)
    steps = peers.ask_first(shelf.steps) if job.config.resume else []
    say = console.say if peers.is_first else lambda line: None
    for age, step in enumerate(steps):
        folder = shelf.path(step)
        try:
            saved = _read_saved_run(folder, workload, peers)
            changes = workload.find_changes(saved, run)
            if not _continues(job, saved, changes, step, say):
                break
            _require_room_for(job, len(steps), changes)
            progress = workload.load(folder)
        except DamagedCheckpointError as error:
            if peers.is_first:
                console.complain(f"WARNING: the checkpoint of step {step} is damaged: {error}")
            continue
        except CheckpointError as error:
            raise JointError(f"cannot resume from {folder}: {error}") from error
        peers.ask_first(partial(_tidy_for_resume, job, shelf, damaged=steps[:age]))
        for line in _announce(job, folder, step, saved, changes):
            say(line)
        return progress
    else:
        if steps:
            raise JointError(f"every checkpoint in {shelf.folder} is damaged; restore one, or {_AFRESH}")
    peers.ask_first(partial(_tidy_for_new_run, job, shelf))
    return Progress()


def _read_saved_run(folder: Path, workload: Workload, peers: Peers) -> Description:
    def read() -> dict[str, Any]:
        try:
            run = workload.read_run(folder)
        except DamagedCheckpointError as error:
            return {"damage": str(error)}
        if run is None:
            raise RefusedError(
                f"{folder} was not saved by fp8-distopt train, or only one of the two jobs has --config; "
                f"move it, or {_AFRESH}"
            )
        return {"run": run}

    answer = peers.ask_first(read)
    if "damage" in answer:
        raise DamagedCheckpointError(answer["damage"])
    return answer["run"]


def _continues(
    job: AnyJob, saved: Description, changes: list[Change], step: int, say: Callable[[str], None]
) -> bool:
    """Another job may follow a finished run in its folder, unless it could be meant to extend that run."""
    # With no step left to take, other keys would only relabel the finished run's results.
    permitted = job.config.changeable_keys() if job.config.steps != step else []
    obstacles = find_obstacles(changes, permitted, step)
    if not obstacles:
        return True
    could_extend = job.config.steps > step and all(change.can_be_permitted(step) for change in obstacles)
    if step < saved["steps"] or could_extend:
        raise RefusedError(
            f"--out {str(job.out)!r} holds a run saved at step {step} of {saved['steps']}, "
            f"and this job differs in {list_changes(obstacles)}; {describe_mends(obstacles, step)}"
        )
    say(f"Starting a new run: this job differs from the finished one in {list_changes(obstacles)}")
    return False


def _require_room_for(job: AnyJob, count: int, changes: list[Change]) -> None:
    """Leaving a key out of the command must not remove checkpoints that the run was told to keep."""
    keep = job.config.keep_checkpoints
    for change in changes if job.config.save and 0 < keep < count - 1 else ():
        if change.key.endswith(("keep_checkpoints", "save_top_k")):
            raise RefusedError(
                f"{change} would remove {count - keep} of the {count} checkpoints in "
                f"{Shelf(job.out).folder}; use the earlier value, or remove those that you do not need"
            )


def _announce(job: AnyJob, folder: Path, step: int, saved: Description, changes: list[Change]) -> list[str]:
    config = job.config
    lines = [f"Resuming from {folder}"]
    if step == config.steps:
        lines = [
            f"The run in {job.out} has finished. Raise steps to go on, or set resume=false to run it anew."
        ]
    if changes:
        lines.append(f"Changed since that checkpoint: {list_changes(changes)}")
    if saved["steps"] != config.steps:
        lr = config.learning_rate(step + 1)
        lines.append(f"The learning rate now follows the schedule for {config.steps} steps, from {lr:.3g}")
    return lines


def _tidy_for_resume(job: AnyJob, shelf: Shelf, damaged: list[int]) -> None:
    for step in damaged:
        kept = shelf.set_aside_damaged(step)
        console.complain(f"WARNING: going back to an earlier checkpoint; the damaged one is kept as {kept}")
    if job.config.save:
        shelf.prepare()


def _tidy_for_new_run(job: AnyJob, shelf: Shelf) -> None:
    if shelf.folder.is_symlink() and (not shelf.folder.is_dir() or any(shelf.folder.iterdir())):
        raise RefusedError(
            f"{shelf.folder} is a link to a folder that is missing or not empty, so a new run cannot start "
            "here; mend the link, or name another --out"
        )
    if archive := output.archive_earlier_run(job.out):
        console.say(f"Moved the earlier run to {archive}")
    if job.config.save:
        shelf.prepare()
