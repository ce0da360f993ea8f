"""Megatron's settings are honored or rejected by name, and `install()` patches its scripts."""

import dataclasses
import re
import sys
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch

import fp8_distopt as fd

pytestmark = pytest.mark.integration

MANUAL = Path(__file__).parents[3] / "docs" / "megatron.md"
REFUSED = [
    ("adam", {"optimizer": "sgd"}),
    ("adam", {"decoupled_weight_decay": False}),
    ("adam", {"optimizer_cpu_offload": True}),
    ("adam", {"lr": None}),
    ("adam", {"use_layer_wise_distributed_optimizer": True}),
    ("adam", {"muon_tp_mode": "rowwise", "optimizer": "muon"}),
    ("adam", {"muon_coefficient_type": "custom", "optimizer": "dist_muon"}),
    ("adam", {"muon_num_ns_steps": 0, "optimizer": "muon"}),
    ("adam", {"muon_momentum": 1.0, "optimizer": "muon"}),
    ("adam", {"muon_split_qkv_per_head": True, "muon_split_qkv": False, "optimizer": "muon"}),
    ("ddp", {"use_megatron_fsdp": True}),
    ("ddp", {"bucket_size": -1}),
    ("model", {"batch_p2p_comm": True, "virtual_pipeline_model_parallel_size": 2}),
    ("model", {"fp8_wgrad": False, "fp8": "hybrid"}),
    ("model", {"fp8_recipe": "custom", "fp8": "hybrid"}),
]


def build(model=(), ddp=(), adam=(), **options):
    """Set the fields after construction, since Megatron's checks of some need Transformer Engine."""
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig

    from tests.integrations.megatron import jobs

    configs = jobs.model_config(), DistributedDataParallelConfig(), OptimizerConfig(lr=0.1, bf16=True)
    (chunk,) = jobs.build_chunks(configs[0])
    for config, changes in zip(configs, (model, ddp, adam), strict=True):
        vars(config).update(changes)
    wrapped = jobs.ours.DistributedDataParallel(configs[0], configs[1], chunk)
    return jobs.ours.get_megatron_optimizer(configs[2], [wrapped], kernels="torch", **options)


def refuse_each():
    from megatron.core.optimizer import OptimizerConfig

    from tests.integrations.megatron import jobs

    with jobs.parallel():
        for config, changes in REFUSED:
            with pytest.raises(fd.ConfigError, match=next(iter(changes))):
                build(**{config: changes})
        with pytest.raises(
            fd.ConfigError, match=r"(?s)optimizer\.optimizer\).*--optimizer adam.*--optimizer-cpu"
        ):
            build(adam={"optimizer": "sgd", "optimizer_cpu_offload": True})
        with pytest.raises(fd.ConfigError, match="dump_param_to_param_group_map"):
            build(dump_param_to_param_group_map="unused")
        with pytest.raises(fd.ConfigError, match="and not in Megatron's"):
            jobs.ours.get_megatron_optimizer(OptimizerConfig(lr=0.1), jobs.Job("megatron").chunks)


def test_unsupported_settings_are_refused_by_name(ranks):
    ranks.run(2, refuse_each)


def bytes_per_parameter():
    from tests.integrations.megatron import jobs

    aware = {"use_precision_aware_optimizer": True}
    cases = {
        "default": {},
        "fp32": {"ddp": {"grad_reduce_in_fp32": True}},
        "remainders": {"adam": aware | {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.float16}},
        "bytes": {"adam": aware | {"exp_avg_dtype": torch.uint8, "store_param_remainders": False}},
        "keyword": {"ddp": {"grad_reduce_in_fp32": True}, "precision": "compact"},
    }
    with jobs.parallel():
        held = {name: build(**case).memory_report()["held"] for name, case in cases.items()}
    kinds = ("gradients", "masters", "moments")
    return {name: tuple(2 * own[kind] / own["weights"] for kind in kinds) for name, own in held.items()}


def test_megatrons_settings_choose_the_formats(ranks):
    assert ranks.run(2, bytes_per_parameter)[0] == {
        "default": (2, 4 / 2, 8 / 2),
        "fp32": (4, 4 / 2, 8 / 2),
        "remainders": (2, 2 / 2, 4 / 2),
        "bytes": (2, 4 / 2, 5 / 2),
        "keyword": (2, 2 / 2, 2 / 2),
    }


def field_names():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig

    return [
        f.name for kind in (OptimizerConfig, DistributedDataParallelConfig) for f in dataclasses.fields(kind)
    ]


def test_the_manual_maps_every_field(ranks):
    patterns = re.findall(r"`(\*?\w[\w*]*)[`=]", MANUAL.read_text())
    names = [name for name in ranks.run(2, field_names)[0] if not name.startswith("_")]
    assert [name for name in names if not any(fnmatch(name, pattern) for pattern in patterns)] == []


def switch():
    import megatron.core.distributed
    import megatron.core.optimizer

    from tests.integrations.megatron import jobs

    def importer(name):
        """Import the two names as Megatron-LM and Megatron-Bridge do."""
        module = ModuleType(name)
        module.DDP = megatron.core.distributed.DistributedDataParallel
        module.get_megatron_optimizer = megatron.core.optimizer.get_megatron_optimizer
        return module

    early = importer("megatron.bridge.training.optim")
    # Not `patch.dict`, which would also drop every module that is first imported in the block.
    with jobs.parallel(), pytest.MonkeyPatch.context() as undo:
        undo.setitem(sys.modules, early.__name__, early)
        expected = jobs.Job("ours", ddp={"overlap_grad_reduce": False}, precision="compact").train(2)
        with jobs.ours.install(precision="compact", kernels="torch"):
            for module in (early, importer("late")):
                with (
                    patch.object(jobs, "MegatronDDP", module.DDP),
                    patch.object(jobs, "megatron_optimizer") as it,
                ):
                    it.OptimizerConfig = megatron.core.optimizer.OptimizerConfig
                    it.get_megatron_optimizer = module.get_megatron_optimizer
                    assert jobs.Job("megatron").train(2) == expected
        assert early.DDP is megatron.core.distributed.DistributedDataParallel is jobs.MegatronDDP


def test_install_reaches_modules_imported_before_and_after(ranks):
    ranks.run(2, switch)
