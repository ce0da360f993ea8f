"""`fp8-distopt bench`."""

from __future__ import annotations

import argparse
import gc

from fp8_distopt.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", nargs="?", choices=["step", "gpt"], help="one benchmark (default: all)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns per contender (default: 15)")
    parser.add_argument("--threads", type=int, help="CPU threads (default: torch's)")
    parser.add_argument(
        "--millions", type=float, help="parameters in the step (default: 25, or on a GPU 1000 if they fit)"
    )
    parser.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="time torch.compile of the stock step too (default: on a GPU)",
    )


def run(args: argparse.Namespace) -> int:
    for option in ("millions", "rounds", "threads"):
        value = getattr(args, option)
        if value is not None and not 0 < value < float("inf"):
            raise ConfigError(f"--{option} {value} is impossible. Pass a number above 0.")

    import torch

    import fp8_distopt.bench.gpt as gpt
    import fp8_distopt.bench.step as step
    from fp8_distopt import devices
    from fp8_distopt.kernels import resolve_kernels

    if args.threads:
        torch.set_num_threads(args.threads)
    device = devices.default_device() if args.device is None else devices.parse(args.device)
    devices.activate(device)
    print(f"{devices.describe(device)}, {resolve_kernels('auto', device)} kernels, torch {torch.__version__}")
    if args.benchmark in (None, "step"):
        with_compile = not devices.is_host(device) if args.compile is None else args.compile
        print(f"\n{step.run(device, args.millions, args.rounds, with_compile)}", flush=True)
        gc.collect()
    if args.benchmark in (None, "gpt"):
        print(f"\n{gpt.run(device, args.rounds)}")
    return 0
