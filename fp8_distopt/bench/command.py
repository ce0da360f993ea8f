"""`fp8-distopt bench`."""

from __future__ import annotations

import argparse
import gc
from functools import partial

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.command import path_argument
from fp8_distopt.pretrain.settings import parse_settings

_TIMED = ("step", "formats", "gpt")
_TIMING_DEFAULTS = {"device": None, "rounds": 15, "threads": None, "millions": None, "compile": None}
_CONVERGENCE_DEFAULTS = {"data": None, "out": path_argument("runs/convergence"), "nproc": 2, "seeds": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "benchmark", nargs="?", choices=[*_TIMED, "growth", "convergence"], help="(default: the first three)"
    )
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="train's keys, for gpt and convergence"
    )
    timing = parser.add_argument_group(", ".join([*_TIMED, "growth"])).add_argument
    timing("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    timing("--rounds", type=int, help="timed turns per contender (default: 15; for growth, 3)")
    timing("--threads", type=int, help="CPU threads (default: torch's)")
    timing(
        "--millions",
        type=float,
        help="parameters (default: 25, or on a GPU 1000 if they fit; for growth's first row, 10)",
    )
    timing(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="time torch.compile of the stock step too (default: on a GPU with FP8 units)",
    )
    convergence = parser.add_argument_group("convergence").add_argument
    convergence("--data", type=path_argument, metavar="PATH", help="a text file (default: Python's manual)")
    convergence("--out", type=path_argument, metavar="DIR", help="for results (default: runs/convergence)")
    convergence("--nproc", type=int, metavar="N", help="ranks (default: 2)")
    convergence("--seeds", type=int, metavar="N", help="runs of each variant (default: 3)")


def run(args: argparse.Namespace) -> int:
    converges = args.benchmark == "convergence"
    defaults = _CONVERGENCE_DEFAULTS if converges else _TIMING_DEFAULTS
    if args.benchmark == "growth":
        defaults = defaults | {"rounds": 3}
    for option in (*_TIMING_DEFAULTS, *_CONVERGENCE_DEFAULTS):
        value = getattr(args, option)
        if value is None:
            setattr(args, option, defaults.get(option))
        elif option not in defaults:
            raise ConfigError(
                f"--{option} is {'not' if converges else 'only'} for bench convergence. Leave it out."
            )
        elif type(value) in (int, float) and not 0 < value < float("inf"):
            raise ConfigError(f"--{option} {value} is impossible. Pass a number above 0.")
    if args.settings and args.benchmark not in ("gpt", "convergence"):
        raise ConfigError(
            f"unrecognized arguments: {' '.join(args.settings)}; only gpt and convergence take keys"
        )
    return _run_convergence(args) if converges else _run_timed(args)


def _run_convergence(args: argparse.Namespace) -> int:
    for word in args.settings:
        if word.partition("=")[0] in ("fp8", "recipe", "precision"):
            raise ConfigError(f"bench convergence sets {word.partition('=')[0]} for each run. Leave it out.")

    import fp8_distopt.bench.convergence as convergence
    from fp8_distopt.pretrain.job import Job
    from fp8_distopt.pretrain.launch import launch

    job = Job(parse_settings(args.settings, convergence.CONFIG), args.data, args.out)
    return launch(job, args.nproc, partial(convergence.compare, args.seeds))


def _run_timed(args: argparse.Namespace) -> int:
    import torch

    import fp8_distopt.bench.gpt as gpt
    import fp8_distopt.bench.growth as growth
    import fp8_distopt.bench.step as step
    from fp8_distopt import devices
    from fp8_distopt.kernels import resolve_kernels

    if args.threads:
        torch.set_num_threads(args.threads)
    device = devices.default_device() if args.device is None else devices.parse(args.device)
    devices.activate(device)
    config = parse_settings(args.settings, gpt.default_config(device))
    with_compile = devices.fp8_matmul_obstacle(device) is None if args.compile is None else args.compile
    benchmarks = {
        "step": partial(step.run, device, args.millions, args.rounds, with_compile),
        "formats": partial(step.run_formats, device, args.millions, args.rounds),
        "gpt": partial(gpt.run, device, args.rounds, config),
        "growth": partial(growth.run, device, args.millions, args.rounds),
    }
    print(f"{devices.describe(device)}, {resolve_kernels('auto', device)} kernels, torch {torch.__version__}")
    for name in [args.benchmark] if args.benchmark else _TIMED:
        print(f"\n{benchmarks[name]()}", flush=True)
        gc.collect()
    return 0
