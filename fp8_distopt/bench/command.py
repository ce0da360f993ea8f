"""The arguments of `fp8-distopt bench`. torch is imported only after they are checked."""

import argparse
import os
from functools import partial
from pathlib import Path

from fp8_distopt.errors import ConfigError
from fp8_distopt.pretrain.command import path_argument
from fp8_distopt.pretrain.gpt.settings import parse_settings
from fp8_distopt.pretrain.settings import FLOAT32_MAX

_REPORTED = ("device", "threads", "json", "plot")
_TIMED = (*_REPORTED, "rounds")
_COMPARED = (*_TIMED, "peers", "tune")
_LINEARS = ("millions", "batch")
_SHARDED = (*_LINEARS, "shard_params")
# Each benchmark's description, and the options that it accepts.
BENCHMARKS = {
    "step": ("the FP8 optimizer step, against AdamW and stock PyTorch", (*_TIMED, "millions", "compile")),
    "tensors": ("the optimizer step on 5,000 small tensors", (*_TIMED, "millions")),
    "formats": ("the optimizer step under each recipe and preset", (*_TIMED, "millions")),
    "experts": ("the optimizer step of mixtures of experts, against a dense model", (*_TIMED, "millions")),
    "experts-loss": ("their validation loss under each recipe", ("device", "threads", "data", "seeds")),
    "gpt": ("a GPT's iteration on one rank, with and without FP8", (*_TIMED, "compile")),
    "iteration": ("an FP32 iteration on several ranks, against baselines", (*_COMPARED, *_SHARDED, "nproc")),
    "muon": ("a Muon iteration, against DDP with torch's Muon", (*_TIMED, *_LINEARS, "nproc")),
    "muon-fp32": ("the same, with FP32 products on both sides", (*_TIMED, *_LINEARS, "nproc")),
    "link": ("an iteration over a rate-limited link, against baselines", (*_COMPARED, *_SHARDED, "gbit")),
    "overlap": ("the communication time that overlap hides on a limited link", (*_TIMED, *_LINEARS, "gbit")),
    "nodes": ("collectives in two levels against flat ones, on a limited link", (*_TIMED, *_LINEARS, "gbit")),
    "demo": ("the demo's GPT on several ranks, against baselines", (*_COMPARED, "nproc")),
    "memory": ("peak memory, against baselines", (*_REPORTED, "peers", "tune", *_SHARDED, "nproc")),
    "growth": ("build, step, save and load times by model size", ("device", "threads", "rounds", "millions")),
    "launches": ("kernel launches and Python calls in a GPU's step, counted on the CPU", ()),
    "prepare": ("the time and memory of prepare, by the size of its input", ("rounds", "millions", "nproc")),
    "convergence": (
        "validation loss under each recipe and preset",
        ("data", "out", "nproc", "seeds", "rates"),
    ),
}
_BY_DEFAULT = ("step", "formats", "gpt", "iteration")
_TAKE_KEYS = ("gpt", "demo", "convergence")
_MAX_THREADS = 4096
_DEFAULTS = {"tune": True, "batch": 16, "gbit": 1.0, "out": Path("runs/convergence"), "seeds": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    descriptions = (f"  {name:<14}{text}" for name, (text, _) in BENCHMARKS.items())
    parser.epilog = "\n".join(["benchmarks:", *descriptions])
    add, default = parser.add_argument, ",".join(_BY_DEFAULT)
    add("benchmarks", nargs="?", type=_benchmarks, metavar="BENCHMARK[,...]", help=f"(default: {default})")
    add("settings", nargs="*", metavar="key=value", help=f"settings of train, for {', '.join(_TAKE_KEYS)}")

    add = parser.add_argument_group("measuring").add_argument
    add("--device", help="such as cpu or cuda:1 (default: the first GPU, or else the CPU)")
    add("--rounds", type=int, help="timed samples of each case (default: 15; for growth and prepare, 3)")
    add("--threads", type=int, help="CPU threads of each rank (default: torch's, shared among the ranks)")
    add(
        "--millions",
        type=float,
        help="parameters in millions (default: 25; memory: 100; growth: from 10; GPU step: up to 1000; "
        "CPU muon: up to 2; GPU experts: 500; for prepare, bytes: from 20)",
    )
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="also time compiled: the stock step; the GPT, beside torchao (default: on a GPU with FP8 units)",
    )
    add("--json", type=path_argument, metavar="FILE", help="write the results and all samples to this file")
    add("--plot", type=path_argument, metavar="FILE", help="write bar charts of the results to this PNG file")

    add = parser.add_argument_group("on several ranks").add_argument
    add("--nproc", type=int, metavar="N", help="ranks, or workers of prepare (default: 2, or 1 with one GPU)")
    add("--peers", metavar="NAME[,...]", help="baselines to run, such as ddp,fsdp2 (default: all)")
    add("--tune", action=argparse.BooleanOptionalAction, help="tune each optimizer first (default: yes)")
    add(
        "--shard-params",
        action="store_true",
        default=None,
        help="run only FP8 with compact and shard_params, and by default beside FSDP2 with BF16 gathers",
    )
    add("--batch", type=int, metavar="N", help="batch size per rank, for the linear layers (default: 16)")
    add("--gbit", type=float, metavar="RATE", help="the link's Gbit/s, in each direction (default: 1)")

    add = parser.add_argument_group("convergence and experts-loss").add_argument
    add("--data", type=path_argument, metavar="PATH", help="a text file (default: Python's manual)")
    add("--out", type=path_argument, metavar="DIR", help="for results (default: runs/convergence)")
    add("--seeds", type=int, metavar="N", help="runs of each variant (default: 3)")
    add("--rates", type=_rates, metavar="LR[,...]", help="train only the baseline, once at each of these")


def run(args: argparse.Namespace) -> int:
    names = args.benchmarks or _BY_DEFAULT
    if args.rates and args.seeds is not None:
        raise ConfigError("--rates trains from one seed, which seed= sets. Leave --seeds out.")
    defaults = _DEFAULTS | {"shard_params": False, "rounds": 3 if {"growth", "prepare"} & set(names) else 15}
    for option in dict.fromkeys(option for _, options in BENCHMARKS.values() for option in options):
        value, users = getattr(args, option), [name for name in BENCHMARKS if option in BENCHMARKS[name][1]]
        if value is None:
            setattr(args, option, defaults.get(option))
        elif not set(users) & set(names):
            flag = f"--{option.replace('_', '-')}"
            raise ConfigError(f"{flag} is only for bench {', '.join(users)}. Leave it out.")
        elif type(value) in (int, float) and not 0 < value < float("inf"):
            raise ConfigError(f"--{option} {value} is out of range. Pass a number above 0.")
    if args.settings and not set(_TAKE_KEYS) & set(args.benchmarks or ()):
        raise ConfigError(
            f"unrecognized arguments: {' '.join(args.settings)}; only {', '.join(_TAKE_KEYS)} take keys"
        )
    if not 0.001 <= args.gbit <= 1000:
        raise ConfigError(f"--gbit {args.gbit:g} is out of range. Pass a rate from 0.001 to 1000.")
    for option in ("json", "plot"):
        _require_writable(option, getattr(args, option))
    if args.plot and args.plot.suffix.lower() != ".png":
        raise ConfigError(f"--plot {str(args.plot)!r} must be a PNG file. End its name in .png.")
    if (args.threads or 0) > _MAX_THREADS:
        raise ConfigError(f"--threads {args.threads} is out of range. Pass {_MAX_THREADS} or fewer.")
    if "convergence" in names:
        return _run_convergence(args)
    if "launches" in names:
        import fp8_distopt.bench.launches as launches

        print(launches.run())
        return 0
    if "prepare" in names:
        import fp8_distopt.bench.prepare as prepare

        print(prepare.run(args.millions or 20, args.nproc or 2, args.rounds))
        return 0

    from fp8_distopt.bench.runner import run_benchmarks

    run_benchmarks(names, args)
    return 0


def _benchmarks(text: str) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    for name in names:
        if name not in BENCHMARKS:
            choices = ", ".join(BENCHMARKS)
            raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (choose from {choices})")
        if name in ("growth", "launches", "prepare", "convergence") and len(names) > 1:
            raise argparse.ArgumentTypeError(f"{name} cannot be combined with other benchmarks; run it alone")
    return names


def _rates(text: str) -> list[float]:
    try:
        rates = list(dict.fromkeys(map(float, text.split(","))))
    except ValueError:
        rates = []
    if not rates or not all(0 < rate <= FLOAT32_MAX for rate in rates):
        raise argparse.ArgumentTypeError(f"{text!r} is invalid. Pass rates above 0, such as 1e-3,3e-3,1e-2.")
    return rates


def _require_writable(option: str, path: Path | None) -> None:
    """Fail before the benchmarks run, rather than when their results are saved."""
    if path is None:
        return
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ConfigError(f"cannot write --{option} {str(path)!r}. Name a file in a folder that exists.")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ConfigError(f"cannot write --{option} {str(path)!r}: permission denied. Name another file.")


def _run_convergence(args: argparse.Namespace) -> int:
    keys = {word.partition("=")[0] for word in args.settings}
    for key in ("fp8", "recipe", "precision", "lr") if args.rates else ("fp8",):
        if key in keys:
            raise ConfigError(f"bench convergence sets {key} for each run. Leave it out.")

    import fp8_distopt.bench.convergence as convergence
    from fp8_distopt.bench.step import FORMATS
    from fp8_distopt.pretrain.gpt.job import GptJob
    from fp8_distopt.pretrain.launch import launch

    job = GptJob(parse_settings(args.settings, convergence.CONFIG), args.data, args.out)
    convergence.require_keys_apply(job.config, is_sweep=bool(args.rates))
    if args.rates:
        return launch(job, args.nproc or 2, partial(convergence.sweep, args.rates))
    chosen = keys & {"recipe", "precision", "wire"}
    formats = [(job.config.recipe, job.config.precision)] if chosen else FORMATS
    return launch(job, args.nproc or 2, partial(convergence.compare, args.seeds, formats))
