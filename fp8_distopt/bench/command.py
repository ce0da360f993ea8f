"""`fp8-distopt bench`."""

from __future__ import annotations

import argparse

from fp8_distopt.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", nargs="?", choices=["step"], help="one benchmark (default: all)")
    parser.add_argument("--millions", type=float, help="parameters in the step, in millions (default: 25)")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns per contender (default: 15)")
    parser.add_argument("--threads", type=int, help="CPU threads (default: torch's)")


def run(args: argparse.Namespace) -> int:
    for option in ("millions", "rounds", "threads"):
        value = getattr(args, option)
        if value is not None and not 0 < value < float("inf"):
            raise ConfigError(f"--{option} {value} is impossible. Pass a number above 0.")

    import torch

    from fp8_distopt import devices
    from fp8_distopt.bench import step

    if args.threads:
        torch.set_num_threads(args.threads)
    print(step.run(devices.default_device(), args.millions or 25, args.rounds))
    return 0
