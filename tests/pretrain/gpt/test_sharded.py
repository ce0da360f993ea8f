"""The command under `shard_params`, against the same run under `shard_grads`."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fp8_distopt.pretrain.gpt import trainer
from fp8_distopt.pretrain.gpt.settings import parse_settings
from tests.oracle import assert_same_snapshots, snapshot
from tests.pretrain.forked import QUICK, run_forked
from tests.pretrain.same_run import assert_same_run
from tests.pretrain.test_resume import roll_back

JOB = ["--nproc", 2, "steps=4", "save_interval=2", "val_interval=3", "layers=2", "bucket_cap_mb=0.004"]


def build_both_ways():
    for keys in (["dtype=bfloat16"], ["fp8=false", "optimizer=muon"]):
        config, results = parse_settings([*QUICK, "shard_grads=true", *keys]), []
        for settings in (config, replace(config, shard_params=True)):
            with mock.patch.object(trainer, "build_model", side_effect=trainer.build_model) as build:
                built = trainer.Trainer(settings, torch.device("cpu"))
            assert (build.call_args.args[1].type == "meta") == settings.shard_params
            results.append((torch.get_rng_state(), snapshot(built.model, built.optimizer)))
        (expected_rng, expected), (rng, actual) = results
        assert torch.equal(rng, expected_rng)
        assert_same_snapshots(actual, expected)


def test_a_sharded_model_is_built_from_the_meta_device_to_the_same_bits(ranks):
    ranks.run(2, build_both_ways)


def train(out, *keys):
    result = run_forked(*JOB, "--out", out, *keys)
    assert result.returncode == 0, result.stderr
    return out


@pytest.mark.slow
def test_runs_sample_and_resume_bit_equal_to_shard_grads(tmp_path):
    expected = train(tmp_path / "grads", "shard_grads=true")
    sharded = train(tmp_path / "params", "shard_params=true")
    assert_same_run(sharded, expected)
    assert "weight_pool" in (sharded / "summary.json").read_text()
    kept = ["shard_params=true", "keep_for_backward=true"]
    for source, mode in ((expected, kept), (sharded, ["shard_grads=true"])):
        roll_back(out := shutil.copytree(source, tmp_path / f"from-{source.name}"), 2)
        assert_same_run(train(out, *mode), expected)
