"""The `train` command. Imports no torch until the settings are read, so help and typos answer at once."""

import argparse
from pathlib import Path

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain import signals
from fp8_distopt.pretrain.settings import describe_settings, parse_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = f"keys, with their defaults:\n{describe_settings()}"
    parser.add_argument(
        "--config",
        type=path_argument,
        metavar="YAML",
        help="train megatron-core's GPT from this NeMo config; the keys are then NeMo's, like model.fp8=true",
    )
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start on this machine (default: 1)")
    parser.add_argument("--steps", metavar="N", help="the same as steps=N")
    parser.add_argument(
        "--data", type=path_argument, metavar="PATH", help="a text file (default: Python's manual)"
    )
    parser.add_argument(
        "--out",
        type=path_argument,
        default="runs/train",
        metavar="DIR",
        help="for results and checkpoints (default: %(default)s)",
    )
    parser.add_argument("settings", nargs="*", metavar="key=value", help="any of the keys below")


def run(args: argparse.Namespace) -> int:
    # Unknown flags first, so that `--lr 0.1` is refused for its flag rather than for its value.
    settings = sorted(args.settings, key=lambda word: not word.startswith("-"))
    if args.steps is not None:
        if any(setting.startswith("steps=") for setting in settings):
            raise ConfigError("--steps and steps= are the same setting; give only one")
        settings.append(f"steps={args.steps}")
    if args.nproc is not None and args.nproc < 1:
        raise ConfigError(f"--nproc must be at least 1, not {args.nproc}")
    if args.config:
        return _run_nemo_config(args, settings)
    config = parse_settings(settings)

    with signals.watching():  # importing torch takes seconds
        from fp8_distopt.pretrain.job import Job
        from fp8_distopt.pretrain.launch import launch
        from fp8_distopt.pretrain.loop import train

        return launch(Job(config, args.data, args.out), args.nproc, train)


def _run_nemo_config(args: argparse.Namespace, settings: list[str]) -> int:
    with signals.watching():
        from fp8_distopt.pretrain.launch import launch
        from fp8_distopt.pretrain.loop import train
        from fp8_distopt.pretrain.nemo.config import read_config
        from fp8_distopt.pretrain.nemo.job import NemoJob
        from fp8_distopt.pretrain.ranks import Placement

        job = NemoJob(read_config(args.config, settings, args.data), args.out)
        nproc = args.nproc or (None if Placement.from_environment() else job.ranks_to_start())
        return launch(job, nproc, train)


def path_argument(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would read as the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)
