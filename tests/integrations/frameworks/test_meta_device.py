"""Models on the meta device in each framework, against the same models built whole."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import fp8_distopt as fd
from tests.integrations.frameworks import support, test_accelerate, test_lightning, test_trl, tiny_lm
from tests.integrations.frameworks.support import GRADS, OPTIONS, PARAMS, launched
from tests.integrations.frameworks.test_trainer import ROWS

pytestmark = pytest.mark.integration

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def init(module):
    for param in module.parameters(recurse=False):
        nn.init.normal_(param, std=0.1)


def built(make, on_meta):
    """Return the model and its optimizer's options. Either way, `init` draws from the same seed."""
    with torch.device("meta" if on_meta else "cpu"):
        model = make()
    torch.manual_seed(0)
    return fd.convert_to_fp8(model if on_meta else model.apply(init)), (
        PARAMS | {"init_fn": init} if on_meta else GRADS
    )


@launched
def in_accelerate():
    def run(on_meta):
        model, options = built(partial(support.make_layers, 0), on_meta)
        accelerator = test_accelerate.make_accelerator(options=options)
        halves = (torch.optim.AdamW(part.parameters()) for part in (model[:2], model[2:]))
        model, *optimizers = accelerator.prepare(model, *halves)
        accelerator.backward(model(torch.full((2, 16), 1.0 + dist.get_rank())).square().sum())
        for optimizer in optimizers:
            optimizer.step()
        return model.state_dict()

    assert_equal(run(True), run(False))
    model = support.make_layers(0)
    with pytest.raises(fd.ConfigError, match="meta"):
        accelerator = test_accelerate.make_accelerator(options={"init_fn": init})
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


def test_accelerate_builds_the_model_with_its_first_optimizer(ranks):
    ranks.run(2, in_accelerate)


@launched
def with_a_second_optimizer(file):
    model = support.make_layers(0)
    accelerator = test_accelerate.make_accelerator(options={"init_from": file})
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model[:2].parameters()))
    assert_equal(model.state_dict(), load_file(file))
    accelerator.backward(model[:2](torch.ones(2, 16)).square().sum())
    optimizer.step()
    trained = copy.deepcopy(model.state_dict())
    accelerator.prepare(torch.optim.AdamW(model[2:].parameters()))
    assert_equal(model.state_dict(), trained)


@pytest.mark.slow
def test_files_are_read_only_once_into_a_model_that_was_not_on_meta(ranks, tmp_path):
    save_file(support.make_layers(1).state_dict(), file := tmp_path / "model.safetensors")
    ranks.run(2, with_a_second_optimizer, file=file)


@launched
def in_lightning(folder):
    def run(name, on_meta, resume=None):
        module, options = built(partial(test_lightning.make_module, True), on_meta)
        trainer = test_lightning.make_trainer(True, folder / name, options)
        if on_meta:
            with pytest.raises(fd.ConfigError, match="num_sanity_val_steps"):
                trainer.validate(module, support.make_loader(16))
        torch.manual_seed(0 if resume is None else 1)  # `idle` is in no optimizer, so only a load restores it
        trainer.fit(module, support.make_loader(32), support.make_loader(16), ckpt_path=resume)
        return module.state_dict()

    expected = run("whole", False)
    assert_equal(run("meta", True), expected)
    assert_equal(run("resumed", True, folder / "whole" / "epoch=0.ckpt"), expected)


@pytest.mark.slow
def test_lightning_builds_the_module_and_then_resumes(ranks, tmp_path):
    ranks.run(2, in_lightning, folder=tmp_path)


def fill(module):
    for param in module.parameters(recurse=False):
        if param.requires_grad:
            nn.init.constant_(param, 0.01)


@launched
def in_trainer(folder, case):
    import peft
    import transformers

    from fp8_distopt.integrations.transformers import Trainer

    def run(name, on_meta, resume=None, device="meta"):
        support.reset_accelerate()
        model, options, keywords = test_trl.pretrained(folder), GRADS, {}
        if resume and case == "muon":  # a load into other weights would keep some of their low bits
            model = transformers.AutoModelForCausalLM.from_pretrained(resume)
        if on_meta:
            with torch.device(device):
                model = transformers.AutoModelForCausalLM.from_config(model.config)
            options = PARAMS | {"init_from": folder / "pretrained"}
        if case == "lora":
            model = peft.get_peft_model(model, tiny_lm.lora())
            options = options | {"init_fn": fill} if on_meta else options
            model = model if on_meta else model.apply(fill)
        if case == "muon":
            keywords["optimizer_cls_and_kwargs"] = fd.DistributedMuon, {"ns_dtype": torch.float32}
        settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder / name, save_only_model=case != "adamw", **settings)
        fd.convert_to_fp8(model, frozen=case == "lora")
        trainer = Trainer(model, arguments, None, ROWS, ROWS, optimizer_options=OPTIONS | options, **keywords)
        if on_meta:
            with pytest.raises(fd.ConfigError, match="eval_on_start"):
                trainer.evaluate()
        trainer.train(resume)
        dist.barrier()
        return model.state_dict()

    assert_equal(run("meta", True), run("whole", False))
    saved = str(folder / "whole" / "checkpoint-1")
    assert_equal(run("meta resumed", True, saved), expected := run("whole resumed", False, saved))
    if case == "muon":  # no optimizer state hides it if init_from is read after the checkpoint
        assert_equal(run("real resumed", True, saved, "cpu"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["adamw", "muon", "lora"])
def test_the_trainer_streams_a_folder_and_then_resumes(ranks, tmp_path, case):
    ranks.run(2, in_trainer, folder=tmp_path, case=case)
