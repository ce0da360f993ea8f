"""The command under `shard_params`, against the same run under `shard_grads`."""

import json
import shutil

import pytest

from tests.pretrain.forked import run_forked
from tests.pretrain.same_run import assert_same_run
from tests.pretrain.test_resume import roll_back

JOB = ["--nproc", 2, "steps=4", "save_interval=2", "val_interval=3", "layers=2", "bucket_cap_mb=0.004"]


def train(out, *keys):
    result = run_forked(*JOB, "--out", out, *keys)
    assert result.returncode == 0, result.stderr
    return out


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["optimizer=muon", "recipe=mxfp8", "micro_batches=2"]], ids=" ".join)
def test_runs_sample_and_resume_bit_equal_to_shard_grads(tmp_path, keys):
    expected = train(tmp_path / "grads", "shard_grads=true", *keys)
    sharded = train(tmp_path / "params", "shard_params=true", *keys)
    assert_same_run(sharded, expected)
    assert "weight_pool" in json.dumps(json.loads((sharded / "summary.json").read_text()))
    kept = ["shard_params=true", "keep_until_step=true" if keys else "keep_for_backward=true"]
    for source, mode in ((expected, kept), (sharded, ["shard_grads=true"])):
        roll_back(out := shutil.copytree(source, tmp_path / f"from-{source.name}"), 2)
        assert_same_run(train(out, *mode, *keys), expected)
