"""State dicts, the adapters' saves and run folders that the released version wrote keep loading."""

import json
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.pretrain.runs import read_metrics
from tests.released import run_folders
from tests.released.saves import OPTIONS, SAVES

FIXTURES = Path(__file__).parent / "fixtures" / "saves"
# The loaded state must match exactly. Later steps need not: another CPU rounds some matmuls differently.
LOSS_TOLERANCE = 2e-3
MARKS = dict.fromkeys(["accelerate", "nemo", "megatron"], (pytest.mark.integration,))
# These two save the same optimizer state as Accelerate, and are slow to import.
MARKS |= dict.fromkeys(["trainer", "lightning"], (pytest.mark.integration, pytest.mark.slow))


@pytest.fixture(scope="module", autouse=True)
def _fresh_ranks_afterwards(ranks):
    """Megatron keeps some of its groups, whose polling threads would slow every later test."""
    yield
    ranks.stop()


def unpack(name, folder):
    """Return what the released version reported after it had saved this fixture."""
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return json.loads((FIXTURES / f"{name}.json").read_text())


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in SAVES])
def test_a_save_loads_whole_and_training_continues_as_it_did(ranks, tmp_path, name):
    expected, (resume, arguments) = unpack(name, tmp_path), SAVES[name]
    results = ranks.run(2, resume, folder=tmp_path, writing=False, **arguments)
    assert [result["state"] for result in results] == [expected["state"]] * 2
    assert results[0]["losses"] == pytest.approx(expected["losses"], rel=LOSS_TOLERANCE)


def resume_with_default_buckets(name, folder):
    resume, arguments = SAVES[name]
    with mock.patch.dict(OPTIONS, bucket_cap_mb=None):
        return resume(folder, writing=False, **arguments)


@pytest.mark.parametrize("name", ["state-dict-full", "state-dict-balanced", "state-dict-compact", "dcp"])
def test_each_ranks_shard_loads_into_other_buckets(ranks, tmp_path, name):
    """The release's default buckets were larger on many ranks."""
    expected = unpack(name, tmp_path)
    results = ranks.run(2, resume_with_default_buckets, name=name, folder=tmp_path)
    assert [result["state"] for result in results] == [expected["state"]] * 2


@pytest.fixture
def resumes(tmp_path, monkeypatch):
    def check(name, train):
        expected = unpack(name, tmp_path / "run")
        earlier, rows = read_metrics(tmp_path / "run"), train()
        assert rows[: len(earlier)] == earlier, "it started anew, since the rows hold other timings"
        assert run_folders.losses_after_the_save(rows) == pytest.approx(
            expected["losses"], rel=LOSS_TOLERANCE
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FP8_DISTOPT_KERNELS", "torch")
    return check


def test_a_run_of_the_built_in_gpt_resumes_as_it_did(resumes):
    resumes("gpt-run", run_folders.train_gpt)


@pytest.mark.integration
@pytest.mark.skipif(torch.cuda.is_available(), reason="megatron-core would use the GPU that it sees")
def test_a_run_of_a_nemo_config_resumes_as_it_did(resumes, ranks):
    resumes("nemo-run", lambda: run_folders.train_nemo(ranks))
