from dataclasses import fields

import pytest

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.config import TrainConfig
from fp8_distopt.pretrain.gpt.settings import format_value, parse_settings
from tests.pretrain.runs import REPOSITORY


def test_values_are_parsed_to_the_type_of_their_key():
    config = parse_settings(["steps=1e3", "lr=2e-4", "fp8=False", "bucket_cap_mb=0.5", "seed=1", "seed=2"])
    assert config == TrainConfig(steps=1000, lr=2e-4, fp8=False, bucket_cap_mb=0.5, seed=2)
    assert type(config.steps) is int
    assert parse_settings(["bucket_cap_mb=auto"]).bucket_cap_mb is None


@pytest.mark.parametrize("text", ["", "007", "true", "auto", "a=b", " ${HOME} 100% ", "naïve\n"])
def test_a_prompt_stays_text(text):
    assert parse_settings([f"prompt={text}"]).prompt == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("widht=64", "unknown key 'widht'; did you mean width="),
        ("learning_rate=1", "did you mean lr="),
        ("--seq-len 8", "did you mean seq_len="),
        ("data=book.txt", "did you mean --data"),
        ("zzz=1", "--help lists the keys"),
        ("fp8", "'fp8' is neither a flag nor key=value"),
        ("fp8=maybe", "fp8 must be true or false"),
        ("steps=2.5", "steps must be a whole number"),
        ("steps=inf", "steps must be a whole number"),
        ("steps=0", "steps must be at least 1"),
        ("lr=", "lr must be a number"),
        ("lr=nan", "lr must be a finite number"),
        ("lr=1e300", "lr must be a finite number"),
        ("lr=-1", "lr must be above 0"),
        ("beta2=1", "beta2 must be below 1"),
        ("min_lr_ratio=2", "min_lr_ratio must be at most 1"),
        ("bucket_cap_mb=0", "bucket_cap_mb must be above 0"),
        ("heads=0", "heads must be at least 1"),
        ("dtype=int8", "dtype must be one of"),
        ("heads=3", "width=128 must be a multiple of heads=3"),
        ("width=40", "leaves no layer in FP8"),
        ("shard_params=true overlap_grad_sync=false", "shard_params=true needs overlap_grad_sync"),
        ("keep_for_backward=true", "keep_for_backward=true needs shard_params"),
        ("shard_params=true cuda_graph=true", "cannot capture shard_params"),
        ("gather_changes=true cuda_graph=true", "cannot capture gather_changes"),
        ("shard_params=true device=xla", "cannot run shard_params"),
        ("gather_changes=true device=xla", "cannot run gather_changes"),
        ("gather_changes=true shard_params=true", "does not apply under shard_params"),
    ],
)
def test_a_bad_setting_is_named(words, message):
    with pytest.raises(ConfigError, match=message):
        parse_settings(words.split())


@pytest.mark.parametrize("key", [setting.name for setting in fields(TrainConfig) if setting.type is int])
def test_every_count_has_a_limit(key):
    only_takes_time = key.endswith(("steps", "interval")) or key in ("seed", "keep_checkpoints")
    with pytest.raises(ConfigError, match=rf"{key} must be (at most|below) \d+"):
        parse_settings([f"{key}={'1e300' if only_takes_time else '1e9'}"])


def test_any_width_is_allowed_without_fp8():
    assert parse_settings(["width=40", "fp8=false"]).width == 40


def test_the_docs_list_every_key_with_its_default():
    manual = (REPOSITORY / "docs" / "training.md").read_text(encoding="utf-8")
    for setting in fields(TrainConfig):
        assert f"| `{setting.name}` | `{format_value(setting.default)}` |" in manual


@pytest.mark.parametrize(
    ("steps", "warmup_steps", "expected"),
    [(4, 2, [0.5, 1.0, 0.55, 0.1]), (2, 0, [0.55, 0.1]), (2, 2, [0.5, 1.0]), (2, 4, [0.25, 0.5])],
)
def test_learning_rate_warms_up_then_decays(steps, warmup_steps, expected):
    config = TrainConfig(lr=1.0, min_lr_ratio=0.1, steps=steps, warmup_steps=warmup_steps)
    assert [config.learning_rate(step) for step in range(1, steps + 1)] == pytest.approx(expected)
