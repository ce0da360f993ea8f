"""Saving a run while it trains."""

from fp8_distopt.checkpoint.background import PendingSave
from fp8_distopt.errors import CheckpointError
from fp8_distopt.pretrain import metrics
from fp8_distopt.pretrain.changes import Description
from fp8_distopt.pretrain.errors import JointError
from fp8_distopt.pretrain.job import AnyJob, Workload
from fp8_distopt.pretrain.peers import Peers
from fp8_distopt.pretrain.progress import Progress
from fp8_distopt.pretrain.shelf import Shelf


class Saver:
    """At most one save is under way. All but `is_writing` is collective."""

    def __init__(
        self, job: AnyJob, workload: Workload, run: Description, peers: Peers, resumed_step: int
    ) -> None:
        self._job, self._workload, self._run, self._peers = job, workload, run, peers
        self._shelf = Shelf(job.out)
        self._saved_step = resumed_step
        self._pending: tuple[int, PendingSave] | None = None
        self._may_prune = False

    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending[1].done()

    def save(self, progress: Progress, background: bool) -> None:
        self.finish()
        if not self._job.config.save:
            return
        self._peers.ask_first(lambda: metrics.make_durable(self._job.out))
        try:
            pending = self._workload.save(self._shelf.path(progress.step), progress, self._run, background)
        except CheckpointError as error:
            raise self._failure(progress.step, error) from error
        self._pending, self._may_prune = (progress.step, pending), progress.looks_sound()
        if not background:
            self.finish()

    def finish(self) -> None:
        """Waits for the save under way. Older checkpoints go only once it is complete."""
        if self._pending is None:
            return
        (step, pending), self._pending = self._pending, None
        try:
            pending.wait()
        except CheckpointError as error:
            raise self._failure(step, error) from error
        self._saved_step = step
        if self._may_prune:
            self._peers.ask_first(lambda: self._shelf.prune(self._job.config.keep_checkpoints))

    def _failure(self, step: int, error: CheckpointError) -> JointError:
        then = f"resumes from step {self._saved_step}" if self._saved_step else "starts from the beginning"
        return JointError(f"step {step} was not saved: {error}\nThe same command {then}.")
