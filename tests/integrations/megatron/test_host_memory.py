"""A save or a load holds about this rank's shard of the state, and not the whole state of its model chunk."""

import pytest
import torch

from tests.integrations.megatron.test_checkpoint import GATED
from tests.live_memory import LiveBytes

pytestmark = pytest.mark.integration

RANKS = 4


def measure(folder):
    """Return the peak of each operation's allocations, in bytes for each parameter of the chunk."""
    from tests.integrations.megatron import jobs, saved_state

    def peak(operation):
        with LiveBytes() as live:
            operation()
        return live.peak / sum(param.numel() for _, param in job.named_parameters())

    model, peaks = GATED | {"num_layers": 4, "hidden_size": 64, "ffn_hidden_size": 128}, {}
    with jobs.parallel():
        theirs, job = (
            jobs.Job(side, model=model, ddp={"bucket_size": 40_000}) for side in ("megatron", "ours")
        )
        theirs.train(1)
        theirs.save(folder / "theirs", saved_state.DEFAULT_LAYOUT)
        peaks["load dp_reshardable"] = peak(lambda: job.load(folder / "theirs"))
        peaks["save"] = peak(lambda: job.save(folder / "ours"))
        peaks["load"] = peak(lambda: job.load(folder / "ours"))
        peaks["save torch"] = peak(lambda: job.optimizer.save_parameter_state(str(folder / "state.pt")))
        peaks["whole"] = peak(
            lambda: [job.optimizer.full_state(param) for _, param in job.named_parameters()]
        )
        torch.distributed.barrier()
    return peaks


@pytest.mark.slow
def test_saves_and_loads_hold_only_the_shard(ranks, tmp_path):
    for name in ("theirs", "ours"):
        (tmp_path / name).mkdir()
    for peaks in ranks.run(RANKS, measure, folder=tmp_path):
        print(peaks)
        assert peaks.pop("whole") >= 12  # which shows that the count sees the state
        assert max(peaks.values()) < 2 * 12 / RANKS  # the rest is the model's own tensors, and one parameter
