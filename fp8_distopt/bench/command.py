"""`fp8-distopt bench`."""

from __future__ import annotations

import argparse
import os
from functools import partial
from pathlib import Path
from typing import Any

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.command import path_argument
from fp8_distopt.pretrain.gpt.settings import parse_settings

_REPORTED = ("device", "threads", "json", "plot")
_TIMED = (*_REPORTED, "rounds")
_PEERS = ("peers", "tune")
_LINEARS = ("millions", "batch")
# What each benchmark shows, and the options that it takes.
BENCHMARKS = {
    "step": ("a whole FP8 step, against fused AdamW and stock operations", (*_TIMED, "millions", "compile")),
    "tensors": ("that step in 5,000 tensors", (*_TIMED, "millions")),
    "formats": ("that step under each recipe and preset", (*_TIMED, "millions")),
    "gpt": ("a GPT's iteration on one rank, with and without FP8", _TIMED),
    "iteration": (
        "an FP32 iteration on several ranks, against the peers",
        (*_TIMED, *_PEERS, *_LINEARS, "nproc"),
    ),
    "link": ("the same with FP8 and compact, over a limited link", (*_TIMED, *_PEERS, *_LINEARS, "gbit")),
    "overlap": ("how much the overlap hides on that link", (*_TIMED, *_LINEARS, "gbit")),
    "demo": ("the demo's GPT on several ranks, against the peers", (*_TIMED, *_PEERS, "nproc")),
    "memory": ("peak memory, against the peers", (*_REPORTED, *_PEERS, *_LINEARS, "nproc")),
    "growth": (
        "building, stepping, saving and loading, as a model grows",
        ("device", "threads", "rounds", "millions"),
    ),
    "convergence": ("validation loss under each recipe and preset", ("data", "out", "nproc", "seeds")),
}
_BY_DEFAULT = ("step", "formats", "gpt", "iteration")
_TAKE_KEYS = ("gpt", "demo", "convergence")
_MOST_THREADS = 4096
_DEFAULTS: dict[str, Any] = {
    "tune": True,
    "batch": 16,
    "gbit": 1.0,
    "out": Path("runs/convergence"),
    "seeds": 3,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "benchmarks:\n" + "\n".join(
        f"  {name:<13}{text}" for name, (text, _) in BENCHMARKS.items()
    )
    parser.add_argument(
        "benchmarks",
        nargs="?",
        type=_benchmarks,
        metavar="BENCHMARK[,...]",
        help=f"(default: {','.join(_BY_DEFAULT)})",
    )
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help=f"train's keys, for {', '.join(_TAKE_KEYS)}"
    )
    timing = parser.add_argument_group("measuring").add_argument
    timing("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    timing("--rounds", type=int, help="timed turns per contender (default: 15; for growth, 3)")
    timing("--threads", type=int, help="CPU threads of each rank (default: torch's, shared among the ranks)")
    timing(
        "--millions",
        type=float,
        help="parameters (default: 25; memory: 100; growth's first row: 10; a GPU's step: up to 1000)",
    )
    timing(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="time torch.compile of the stock step too (default: on a GPU with FP8 units)",
    )
    timing("--json", type=path_argument, metavar="FILE", help="write every figure and turn to this file")
    timing("--plot", type=path_argument, metavar="FILE", help="draw the tables in this PNG file")
    racing = parser.add_argument_group("on several ranks").add_argument
    racing("--nproc", type=int, metavar="N", help="ranks (default: 2, or 1 where there is one GPU)")
    racing("--peers", metavar="NAME[,...]", help="such as ddp,fsdp2 (default: all)")
    racing(
        "--tune", action=argparse.BooleanOptionalAction, help="try each one's settings first (default: yes)"
    )
    racing("--batch", type=int, metavar="N", help="rows per rank through the linears (default: 16)")
    racing("--gbit", type=float, metavar="RATE", help="the link's Gbit/s, each way (default: 1)")
    convergence = parser.add_argument_group("convergence").add_argument
    convergence("--data", type=path_argument, metavar="PATH", help="a text file (default: Python's manual)")
    convergence("--out", type=path_argument, metavar="DIR", help="for results (default: runs/convergence)")
    convergence("--seeds", type=int, metavar="N", help="runs of each variant (default: 3)")


def run(args: argparse.Namespace) -> int:
    names = args.benchmarks or _BY_DEFAULT
    defaults = _DEFAULTS | {"rounds": 3 if "growth" in names else 15}
    for option in dict.fromkeys(option for _, options in BENCHMARKS.values() for option in options):
        value, takers = getattr(args, option), [name for name in BENCHMARKS if option in BENCHMARKS[name][1]]
        if value is None:
            setattr(args, option, defaults.get(option))
        elif not set(takers) & set(names):
            raise ConfigError(f"--{option} is only for bench {', '.join(takers)}. Leave it out.")
        elif type(value) in (int, float) and not 0 < value < float("inf"):
            raise ConfigError(f"--{option} {value} is impossible. Pass a number above 0.")
    if args.settings and not set(_TAKE_KEYS) & set(args.benchmarks or ()):
        raise ConfigError(
            f"unrecognized arguments: {' '.join(args.settings)}; only {', '.join(_TAKE_KEYS)} take keys"
        )
    if not 0.001 <= args.gbit <= 1000:
        raise ConfigError(f"--gbit {args.gbit:g} is out of range. Pass a rate from 0.001 to 1000.")
    for option in ("json", "plot"):
        _require_writable(option, getattr(args, option))
    if args.plot and args.plot.suffix.lower() != ".png":
        raise ConfigError(f"--plot {str(args.plot)!r} would hold a PNG picture. End its name in .png.")
    if (args.threads or 0) > _MOST_THREADS:
        raise ConfigError(f"--threads {args.threads} is out of range. Pass {_MOST_THREADS} or fewer.")
    if "convergence" in names:
        return _run_convergence(args)

    from fp8_distopt.bench.program import run_benchmarks

    run_benchmarks(names, args)
    return 0


def _benchmarks(text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in BENCHMARKS:
            raise argparse.ArgumentTypeError(
                f"invalid choice: {name!r} (choose from {', '.join(BENCHMARKS)})"
            )
        if name in ("growth", "convergence") and len(names) > 1:
            raise argparse.ArgumentTypeError(f"{name} runs alone")
    return names


def _require_writable(option: str, path: Path | None) -> None:
    """Now, and not after minutes of measuring."""
    if path is None:
        return
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ConfigError(f"cannot write --{option} {str(path)!r}. Name a file in a folder that exists.")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ConfigError(f"cannot write --{option} {str(path)!r}: permission denied. Name another file.")


def _run_convergence(args: argparse.Namespace) -> int:
    for word in args.settings:
        if word.partition("=")[0] in ("fp8", "recipe", "precision"):
            raise ConfigError(f"bench convergence sets {word.partition('=')[0]} for each run. Leave it out.")

    import fp8_distopt.bench.convergence as convergence
    from fp8_distopt.pretrain.gpt.job import GptJob
    from fp8_distopt.pretrain.launch import launch

    job = GptJob(parse_settings(args.settings, convergence.CONFIG), args.data, args.out)
    return launch(job, args.nproc or 2, partial(convergence.compare, args.seeds))
