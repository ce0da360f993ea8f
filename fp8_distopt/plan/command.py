"""The `fp8-distopt plan` command. It imports torch only after the arguments are checked."""

from __future__ import annotations

import argparse

from fp8_distopt.errors import ConfigError
from fp8_distopt.plan.hardware import add_hardware_arguments, read_hardware, wants_step_time
from fp8_distopt.plan.quantities import count, share
from fp8_distopt.pretrain import console
from fp8_distopt.pretrain.command import path_argument
from fp8_distopt.pretrain.gpt.settings import parse_settings
from fp8_distopt.pretrain.limits import MAX_RANKS

_DEFAULT_RANKS = 8
_DEFAULT_CHANGED = 0.15
_SHAPE_KEYS = ("layers", "width", "heads", "seq_len")
_FP8_KEYS = ("fp8", "recipe", "transpose_cache")
_SHARDING_KEYS = ("shard_params", "keep_for_backward", "keep_until_step", "shard_size", "bucket_cap_mb")
_LINK_KEYS = ("wire", "gather_changes")
_KEYS = ("optimizer", *_FP8_KEYS, "dtype", "device", *_SHARDING_KEYS, *_LINK_KEYS, "micro_batches")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"Accepted keys of train: {', '.join(_KEYS)}. Without --params or --model it plans train's GPT, "
        f"which takes {', '.join(_SHAPE_KEYS)} too. device=auto plans for a GPU. "
        "shard_params=true shows only the rows with it, and false only the others. "
        "With --config the keys are NeMo's, like model.fp8=true."
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--params", type=count, metavar="N", help="a parameter count, such as 7B or 1.3e9")
    source.add_argument(
        "--model", type=path_argument, metavar="PATH", help="a Hugging Face config.json or its folder"
    )
    source.add_argument("--config", type=path_argument, metavar="YAML", help="a NeMo config")
    parser.add_argument(
        "--ranks", type=count, metavar="N", help="total ranks (default: 8, or the config's nodes x devices)"
    )
    parser.add_argument("--micro-batches", metavar="N", help="the same as micro_batches=N (default: 1)")
    parser.add_argument(
        "--changed",
        type=share,
        default=_DEFAULT_CHANGED,
        metavar="SHARE",
        help="of the FP8 codes, in a step, for gather_changes (default: 15%%)",
    )
    parser.add_argument("settings", nargs="*", metavar="key=value")
    add_hardware_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.ranks is not None and args.ranks > MAX_RANKS:
        raise ConfigError(f"--ranks must be at most {MAX_RANKS}, not {args.ranks}")
    if args.config:
        return _run_nemo_config(args)
    ranks = args.ranks or _DEFAULT_RANKS
    settings = args.settings + ([] if args.micro_batches is None else [f"micro_batches={args.micro_batches}"])
    config = parse_settings(settings)
    hardware = read_hardware(args, config.device == "cpu", config.micro_batches)
    allowed = _KEYS if args.params or args.model else (*_KEYS, *_SHAPE_KEYS)
    keys = [setting.partition("=")[0] for setting in settings]
    for key in keys:
        if key not in allowed:
            raise ConfigError(f"{key} does not change this plan; its keys are {', '.join(allowed)}")

    from fp8_distopt.comm.mesh import require_divides
    from fp8_distopt.plan import models, report
    from fp8_distopt.plan.buffers import Nodes

    require_divides(config.shard_size or 1, ranks)
    shards, node_size = config.shard_size or ranks, args.node_size or 1
    if shards < ranks and node_size < ranks and shards % node_size and node_size % shards:
        raise ConfigError(
            f"with shard_size={shards}, some shard groups would straddle nodes of {node_size}, which the "
            "estimate does not cover; make one a multiple of the other"
        )
    if args.model:
        model = models.hugging_face(args.model)
        if hardware and any("expert" in name for name, _ in model.named_parameters()):
            console.print_error(
                "warning: the estimate sends each token through every expert, so compute is too high"
            )
    else:
        model = models.linear_layers(args.params) if args.params else models.builtin_gpt(config)
    nodes = Nodes(node_size, args.flat)
    print("\n".join(report.data_parallel_plan(model, config, ranks, nodes, hardware, keys, args.changed)))
    return 0


def _run_nemo_config(args: argparse.Namespace) -> int:
    if wants_step_time(args):
        raise ConfigError(
            "the step time ignores tensor and pipeline parallelism, so --config is not supported; pass one "
            "rank's share of the model as --params, and the data-parallel size as --ranks"
        )
    if args.micro_batches is not None:
        raise ConfigError(
            "with --config, model.global_batch_size and model.micro_batch_size give the micro-batches"
        )
    from fp8_distopt.plan import nemo_config

    config = nemo_config.read_for_plan(args.config, args.settings)
    if not (args.ranks or config.devices):
        raise ConfigError("trainer.devices is not a count, so the plan needs --ranks N")
    ranks = args.ranks or config.nodes * (config.devices or 1)
    if ranks > MAX_RANKS:
        raise ConfigError(f"trainer.num_nodes x trainer.devices must be at most {MAX_RANKS}, not {ranks}")

    from fp8_distopt.plan import report
    from fp8_distopt.plan.buffers import Nodes

    micro_batches, uneven = nemo_config.micro_batches(config, ranks)
    vocab_size, guess = nemo_config.vocabulary(config, args.config, args.settings)
    nodes = Nodes(args.node_size or config.devices or 1, args.flat)
    lines = report.megatron_plan(config, vocab_size, bool(guess), ranks, nodes, micro_batches, args.changed)
    text = "\n".join(lines)
    warnings = [*config.notes, *(f"train would refuse this: {each.message}" for each in config.refusals)]
    for warning in filter(None, [*warnings, uneven, guess]):
        console.print_error(f"warning: {warning}")
    console.print_line(text)
    return 0
