"""The `Trainer`, PEFT and TRL under `shard_params`, against the same programs under `shard_grads`."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import fp8_distopt as fd
from fp8_distopt.optim.sharded.gather_sync import GatherSync
from fp8_distopt.optim.sharded.param import is_sharded
from tests.integrations.frameworks import support, test_trl, tiny_lm
from tests.integrations.frameworks.support import GRADS, KEPT, OPTIONS, PARAMS, launched
from tests.integrations.frameworks.test_trainer import ROWS, make_trainer, train
from tests.integrations.frameworks.tiny_lm import TOKENS

pytestmark = pytest.mark.integration

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
SHORT = {"max_steps": 2, "save_steps": 1, "gradient_accumulation_steps": 2}


@launched
def follow_shard_grads(folder, settings, modes):
    def run(name, options, resume=None):
        result = train(True, folder / name, resume, options=options, **SHORT, **settings)
        return result | {"file": load_file(folder / name / "checkpoint-2" / "model.safetensors")}

    expected = run("grads", GRADS)
    runs = [run("params", options) for options in modes]
    runs += [
        run("resumed", o, folder / n / "checkpoint-1") for n, o in (("grads", PARAMS), ("params", GRADS))
    ]
    for actual in runs:
        support.assert_identical(actual, expected)
        assert_equal(actual["file"], expected["file"])  # also that the tied head is left out
        assert (actual["losses"], actual["norms"]) == (expected["losses"], expected["norms"])


MUON = {"keywords": {"optimizer_cls_and_kwargs": (fd.DistributedMuon, {"ns_dtype": torch.float32})}}
REENTRANT = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({"fp8": True, "activation_checkpointing": True}, [PARAMS]),
        pytest.param({"bf16": True, **REENTRANT}, [*KEPT, PARAMS], marks=pytest.mark.slow),
        pytest.param({"fp8": True, **MUON}, [*KEPT, PARAMS], marks=pytest.mark.slow),
    ],
    ids=["fp8", "autocast", "muon"],
)
def test_training_and_resuming_are_bit_equal_to_shard_grads(ranks, tmp_path, settings, modes):
    ranks.run(2, follow_shard_grads, folder=tmp_path, settings=settings, modes=modes)


def sampling_callback(samples):
    import transformers

    def sample(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            with torch.no_grad(), torch.random.fork_rng([]):
                samples.append(model(TOKENS[:1, :2]).logits)

    events = ("train_begin", "epoch_begin", "step_end", "log", "evaluate", "save", "predict", "train_end")
    return type("Sampler", (transformers.TrainerCallback,), {f"on_{event}": sample for event in events})()


@launched
def read_unevenly(folder):
    def run(name, options):
        samples, length = [], 3 + 4 * dist.get_rank()
        settings = SHORT | {"kind": "Seq2SeqTrainer", "predict_with_generate": True, "eval_strategy": "steps"}
        settings |= {"load_best_model_at_end": True, "greater_is_better": True}
        keywords = {"callbacks": [sampling_callback(samples)]}
        trainer = make_trainer(True, folder / name, fp8=True, options=options, keywords=keywords, **settings)
        trainer.model.config.pad_token_id = trainer.model.generation_config.pad_token_id = 0
        trainer.train()
        assert trainer.state.best_global_step == 1
        if options is PARAMS:
            support.assert_no_whole_copies(trainer.model)
        prompts = [{key: value[:2] for key, value in row.items()} for row in ROWS[:3]]
        predicted = trainer.predict(prompts, min_length=length, max_length=length)
        generated = trainer.model.generate(TOKENS[:1, :2], min_length=length, max_length=length)
        generated = trainer.accelerator.gather(trainer.accelerator.pad_across_processes(generated, dim=1))
        trainer.save_model(folder / name / "all")
        trainer.model.save_pretrained(folder / name / "pretrained")
        if trainer.is_world_process_zero():
            trainer.save_model(folder / name / "alone")
        trainer.accelerator.wait_for_everyone()
        best = load_file(folder / name / "checkpoint-1" / "model.safetensors")
        for saved in ("all", "pretrained", "alone"):
            assert_equal(load_file(folder / name / saved / "model.safetensors"), best)
        return samples, predicted.predictions, predicted.metrics["test_loss"], generated, best

    assert_equal(run("params", PARAMS), run("grads", GRADS))


def test_callbacks_generation_and_saves_may_differ_by_rank(ranks, tmp_path):
    ranks.run(2, read_unevenly, folder=tmp_path)


@launched
def save_alone(folder):
    trainer = make_trainer(True, folder, options=PARAMS, max_steps=1, save_strategy="no")
    trainer.train()
    trainer.accelerator.save_timeout = 0.2
    if trainer.is_world_process_zero():
        with pytest.raises(fd.RankMismatchError, match="must run on every rank"):
            trainer.save_model()
    dist.barrier()
    trainer.accelerator.wait_for_everyone()


@pytest.mark.slow
def test_a_save_that_no_other_rank_serves_is_an_error(ranks, tmp_path):
    ranks.run(2, save_alone, folder=tmp_path)


def adapter_trainer(folder, options, case, **arguments):
    import peft
    import transformers

    from fp8_distopt.integrations.transformers import Trainer

    support.reset_accelerate()
    config = {
        "DoRA and head": tiny_lm.lora(use_dora=True, modules_to_save=["lm_head"]),
        "embedding": tiny_lm.lora(target_modules=["embed_tokens", "q_proj"]),
        "prompt": peft.PromptEncoderConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=4, encoder_hidden_size=32
        ),
    }.get(case, tiny_lm.lora())
    model = peft.get_peft_model(tiny_lm.language_model(), config)
    if case != "plain":
        fd.convert_to_fp8(model, frozen=True)
    settings = SHORT | {"use_cpu": True, "disable_tqdm": True, "learning_rate": 1e-2} | arguments
    settings = transformers.TrainingArguments(folder, per_device_train_batch_size=2, **settings)
    return Trainer(model, settings, None, ROWS, ROWS[:4], optimizer_options=OPTIONS | options)


@launched
def fine_tune_adapters(folder, case):
    def run(name, options, resume=None):
        best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": case != "prompt"}
        trainer = adapter_trainer(folder / name, options, case, **best)
        trainer.train(resume and str(folder / resume / "checkpoint-1"))
        model = trainer.model
        base = [p for n, p in model.named_parameters() if "q_proj" in n and not p.requires_grad]
        assert [is_sharded(p) for p in base] == [options is PARAMS]
        with mock.patch.object(GatherSync, "fetch", autospec=True, side_effect=GatherSync.fetch) as fetch:
            trainer.save_model(folder / name / "trainer")
        assert all(i.param is not base[0] for c in fetch.call_args_list for i, _ in c.args[1].members)
        model.save_pretrained(folder / name / "peft", is_main_process=dist.get_rank() == 0)
        if case != "prompt":
            model = model.merge_and_unload()
            model.save_pretrained(folder / name / "merged")
        dist.barrier()
        files = {path.parent.name: load_file(path) for path in folder.glob(f"{name}/[tpm]*/*.safetensors")}
        assert_equal(files["trainer"], files["peft"])
        return files, model(input_ids=TOKENS).logits

    expected = run("grads", GRADS)
    assert_equal(run("params", PARAMS), expected)
    if case in ("plain", "fp8"):
        assert_equal(run("resumed", PARAMS, "grads"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fp8", "plain", "DoRA and head", "embedding", "prompt"])
def test_adapters_train_save_and_merge_over_a_sharded_base(ranks, tmp_path, case):
    ranks.run(2, fine_tune_adapters, folder=tmp_path, case=case)


@launched
def follow_in_trl(folder, method, with_lora):
    def run(name, options):
        model = fd.convert_to_fp8(test_trl.pretrained(folder))
        settings = {"max_steps": 2}
        if method == "DPO" and not with_lora:
            settings |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
        extra = {"peft_config": tiny_lm.lora()} if with_lora else {}
        with mock.patch.dict(OPTIONS, options):
            trainer = test_trl.make_trainer(method, model, folder / name, settings=settings, **extra)
        losses = test_trl.losses_of(trainer)
        assert any(map(is_sharded, trainer.model.parameters())) == (options is PARAMS)
        return losses, trainer.model.state_dict()

    assert_equal(run("params", PARAMS), run("grads", GRADS))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "with_lora"), [("SFT", False), ("DPO", False), ("DPO", True)])
def test_trl_is_bit_equal_to_shard_grads(ranks, tmp_path, method, with_lora):
    ranks.run(2, follow_in_trl, folder=tmp_path, method=method, with_lora=with_lora)
