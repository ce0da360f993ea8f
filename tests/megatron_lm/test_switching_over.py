"""What `install()` does to a whole run of Megatron-LM, apart from its losses."""

import pytest

from tests.stack.forks import ForkServer, RankError
from tests.stack.loop import LOCAL_LAYERS, OVERLAP, Run, assert_agree, pretrain


def test_it_trains_and_resumes_in_another_layout_without_transformer_engine(tmp_path):
    flags = f"{LOCAL_LAYERS} --use-cpu-initialization"
    saving = f"{flags} {OVERLAP} --save {tmp_path} --save-interval 3 --exit-interval 3"
    with ForkServer(te=False) as forks:
        expected = pretrain(forks, 1, "megatron", flags)
        first = pretrain(forks, 2, "ours", saving)
        second = pretrain(forks, 2, "ours", f"{flags} --pipeline-model-parallel-size 2 --load {tmp_path}")
    assert list(second.losses) == [4, 5, 6]
    assert_agree(Run(first.losses | second.losses, first.norms | second.norms, [], []), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use-precision-aware-optimizer --optimizer-cpu-offload", "remove --optimizer-cpu-offload"),
        ("--embedding-min-norm 0.1", "remove --embedding-min-norm"),
        ("--optimizer sgd", "pass --optimizer adam"),
    ],
)
def test_a_refusal_names_the_flag(forks, flags, message):
    with pytest.raises(RankError, match=f"ConfigError: .*{message}"):
        pretrain(forks, 1, "ours", flags)


def build_a_mimo_optimizer():
    from megatron.core.models import mimo

    from fp8_distopt.integrations.megatron import install

    install()
    mimo.get_mimo_optimizer(None, None)


def test_the_mimo_optimizer_is_refused_since_it_would_not_clip(forks):
    with pytest.raises(RankError, match="ConfigError: get_mimo_optimizer"):
        forks.run(1, build_a_mimo_optimizer)


def count_warnings():
    import warnings

    caught = []
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *more: caught.append(str(message))
    return lambda chunks, optimizer: [message for message in caught if "fp8_distopt" in message]


def test_no_field_that_megatron_fills_in_is_unknown(forks):
    assert pretrain(forks, 2, "ours", f"{OVERLAP} --train-iters 1", setup=count_warnings).extras == [[], []]
