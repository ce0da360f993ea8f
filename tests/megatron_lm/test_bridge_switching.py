"""Megatron-Bridge's own `load_checkpoint`, with its default settings, on what Megatron's optimizer saved."""

from tests.megatron_lm.test_bridge import FP8, OVERLAP, pretrain
from tests.stack.forks import ForkServer
from tests.stack.loop import assert_agree

AFTER = (4, 5, 6)


def test_a_run_switches_over_and_then_resumes_bit_for_bit(tmp_path):
    def saving(name, interval):
        return OVERLAP | {"checkpoint.save": str(tmp_path / name), "checkpoint.save_interval": interval}

    def loading(name, step):
        return OVERLAP | {"checkpoint.load": str(tmp_path / name), "checkpoint.ckpt_step": step}

    with ForkServer(bridge=True) as bridge:
        theirs = pretrain(bridge, "megatron", FP8, saving("theirs", 3))
        ours = pretrain(bridge, "ours", FP8, loading("theirs", 3) | saving("ours", 4))
        again = pretrain(bridge, "ours", FP8, loading("ours", 4))
    losses, norms = ({step: values[step] for step in AFTER} for values in theirs[:2])
    assert_agree(ours, theirs._replace(losses=losses, norms=norms))
    assert again.losses == {step: ours.losses[step] for step in AFTER[1:]}
