"""PEFT's adapters over an FP8 base, against the same adapters over its dense copy."""

import copy
import logging

import pytest
import torch

import fp8_distopt as fd
from tests.integrations.frameworks import tiny_lm
from tests.integrations.frameworks.tiny_lm import TOKENS

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]

MODELS = pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("llama", torch.float32),
        ("gpt2", torch.bfloat16),
        pytest.param("llama", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("gpt2", torch.float32, marks=pytest.mark.slow),
    ],
    ids=str,
)


def adapted(kind="llama", dtype=torch.float32, convert_first=False, **options):
    import peft  # slow

    model = tiny_lm.language_model(kind, dtype)
    if convert_first:
        return peft.get_peft_model(fd.convert_to_fp8(model), tiny_lm.lora(**options))
    return fd.convert_to_fp8(peft.get_peft_model(model, tiny_lm.lora(**options)), frozen=True)


def fp8_weights(model):
    return {name: param for name, param in model.named_parameters() if isinstance(param, fd.Fp8Weight)}


def loss_of(model):
    tokens = TOKENS.to(model.device)
    return model(input_ids=tokens, labels=tokens).loss


def fine_tune(model, make=fd.DistributedAdam, lr=1e-2):
    optimizer, losses = make(model.parameters(), lr=lr), []
    for _ in range(8):
        losses.append(loss_of(model))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in (*losses, loss_of(model))]


def bytes_per_weight(model):
    """Count every tensor that the weights' storages refer to."""

    def tensors(value):
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value).__module__.startswith("fp8_distopt.fp8"):
            for field in getattr(value, "__dict__", {}).values():
                yield from tensors(field)

    weights = fp8_weights(model).values()
    return sum(t.nbytes for w in weights for t in tensors(w.fp8)) / sum(w.numel() for w in weights)


@MODELS
@pytest.mark.parametrize("convert_first", [False, True])
def test_adapters_train_save_load_and_switch_off(tmp_path, kind, dtype, convert_first):
    import peft

    model = adapted(kind, dtype, convert_first)
    assert list(fp8_weights(model)) == [n for n, _ in model.named_parameters() if "base_layer.weight" in n]
    expected = fine_tune(fd.convert_from_fp8(copy.deepcopy(model)), torch.optim.AdamW)
    losses = fine_tune(model)
    assert losses == pytest.approx(expected, rel=0.05) and losses[-1] < 0.8 * losses[0]
    assert bytes_per_weight(model) < 2.1
    with model.disable_adapter():
        assert loss_of(model).item() == losses[0]

    model.save_pretrained(tmp_path)
    base = tiny_lm.language_model(kind, dtype)
    loaded = peft.PeftModel.from_pretrained(fd.convert_to_fp8(base) if convert_first else base, tmp_path)
    fd.convert_to_fp8(loaded, frozen=True)  # these adapters are frozen too
    assert fp8_weights(loaded).keys() == fp8_weights(model).keys()
    assert loss_of(loaded).item() == losses[-1]


def test_without_frozen_the_adapters_stay_dense_and_the_log_says_what_to_pass(caplog):
    import peft

    model = peft.get_peft_model(tiny_lm.language_model(), tiny_lm.lora(modules_to_save=["up_proj"]))
    assert not fp8_weights(fd.convert_to_fp8(model))
    assert any(r.levelno == logging.WARNING and "frozen=True" in r.getMessage() for r in caplog.records)


@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}])
def test_a_head_that_peft_wraps_stays_dense(options):
    names = fp8_weights(adapted(**options))
    assert len(names) == 7 and not any("lm_head" in name for name in names)


def stored_bytes(model):
    return [
        (w.codes.clone(), w.transposed_codes.clone(), w.scale.clone()) for w in fp8_weights(model).values()
    ]


@MODELS
@pytest.mark.parametrize(
    ("options", "safe_merge", "cycles"),
    [({}, False, 100), ({}, True, 10), ({"use_dora": True}, False, 10), ({"use_dora": True}, True, 10)],
    ids=["LoRA", "safe LoRA", "DoRA", "safe DoRA"],
)
def test_unmerging_gives_back_the_base(kind, dtype, options, safe_merge, cycles):
    model = adapted(kind, dtype, **options)
    losses, base = fine_tune(model, lr=1e-3), stored_bytes(model)
    for cycle in range(cycles):
        model.merge_adapter(safe_merge=safe_merge)
        if cycle in (0, cycles - 1):
            assert abs(loss_of(model).item() - losses[-1]) < 0.1 * (losses[0] - losses[-1])
        model.unmerge_adapter()
    assert loss_of(model).item() == losses[-1]
    torch.testing.assert_close(stored_bytes(model), base, rtol=0, atol=0)
    assert bytes_per_weight(model) < 2.1


def test_a_safe_merge_that_bf16_mostly_rounds_away_is_undone():
    model = adapted("llama", torch.bfloat16)
    losses = fine_tune(model, lr=1e-4)
    model.merge_adapter(safe_merge=True)
    model.unmerge_adapter()
    assert loss_of(model).item() == losses[-1] and bytes_per_weight(model) < 2.1


@pytest.mark.parametrize("convert_first", [False, True])
def test_merging_between_steps_changes_no_bit_of_training(convert_first):
    def train(merges):
        model = adapted("gpt2", torch.bfloat16, convert_first)
        optimizer = fd.DistributedAdam(model.parameters(), lr=3e-3, model=model)
        for _ in range(8):
            if merges:
                model.merge_adapter()
                model.generate(input_ids=TOKENS[:1], max_new_tokens=2)
                model.unmerge_adapter()
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert bytes_per_weight(model) < 2.1
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["HRA", "IA3"])
def test_unmerging_a_product_gives_back_the_base(method):
    import peft

    config = getattr(peft, f"{method}Config")(target_modules=["q_proj", "down_proj"])
    model = fd.convert_to_fp8(peft.get_peft_model(tiny_lm.language_model(), config), frozen=True)
    losses = fine_tune(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert loss_of(model).item() == losses[-1] and bytes_per_weight(model) < 2.1


@MODELS
@pytest.mark.parametrize("convert_first", [False, True])
def test_merge_and_unload_keeps_updates_too_small_for_fp8(tmp_path, kind, dtype, convert_first):
    """The oracle is the same merge into a dense copy of the base."""
    import transformers

    model = adapted(kind, dtype, convert_first)
    fine_tune(model, lr=3e-4)
    dense = fd.convert_from_fp8(copy.deepcopy(model))
    with dense.disable_adapter():
        untrained = loss_of(dense).item()
    expected = dense.merge_and_unload()
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    gain, dense_gain = (untrained - loss_of(each).item() for each in (merged, expected))
    assert gain == pytest.approx(dense_gain, rel=0.05) and gain > 0.05
    for result in (transformers.AutoModelForCausalLM.from_pretrained(tmp_path), fd.convert_from_fp8(merged)):
        torch.testing.assert_close(result.state_dict(), expected.state_dict())
