"""The arguments and output of `fp8-distopt doctor`."""

import argparse
import math
from pathlib import Path

from fp8_distopt.doctor.output import print_section
from fp8_distopt.errors import ConfigError

_TIMEOUT_SECONDS = 300.0
_MOST_MIB = 4096  # the checks number a buffer's elements in int32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu, cuda:1, xpu or mps (default: the one that train uses)")
    cluster = parser.add_argument_group("under a launcher, such as torchrun")
    cluster.add_argument("--shard-size", type=int, help="the optimizer's shard_size (default: all ranks)")
    cluster.add_argument("--node-size", type=int, help="the optimizer's node_size (default: the launcher's)")
    cluster.add_argument("--folder", type=Path, help="try a save and a load in this folder")
    cluster.add_argument("--mib", type=float, help="MiB in each collective (default: 128, or 16 on a CPU)")
    cluster.add_argument(
        "--timeout", type=float, help=f"seconds that one check may take (default: {_TIMEOUT_SECONDS:g})"
    )


def run(args: argparse.Namespace) -> int:
    from fp8_distopt.pretrain.ranks import RankInfo
    from fp8_distopt.runtime import launcher

    limits = {"shard_size": math.inf, "node_size": math.inf, "mib": _MOST_MIB, "timeout": 86_400}
    for name, limit in limits.items():
        if (value := getattr(args, name)) is not None and not 0 < value <= limit:
            most = "" if limit == math.inf else f", and at most {limit}"
            raise ConfigError(f"{_flag(name)} {value} is invalid. Pass a number above 0{most}.")
    if (rank_info := RankInfo.from_environment()) is None:
        for name in (name for name in (*limits, "folder") if getattr(args, name) is not None):
            raise ConfigError(
                f"{_flag(name)} is for the check of a cluster. Start it on every rank, as in: "
                "torchrun --nproc-per-node 8 -m fp8_distopt doctor"
            )
        if launcher.task_count() > 1:
            print(
                "RANK is not set, so this checks one device and not the cluster. Start it through torchrun, "
                "or set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT."
            )
        return _check_one_device(args)

    from fp8_distopt.doctor import preflight

    timeout = args.timeout or _TIMEOUT_SECONDS
    settings = preflight.Settings(
        args.device, args.shard_size, args.node_size, args.folder, args.mib, timeout
    )
    return preflight.run(settings, rank_info)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _check_one_device(args: argparse.Namespace) -> int:
    from fp8_distopt.doctor import checks, survey
    from fp8_distopt.kernels import resolve_kernels, select_kernels
    from fp8_distopt.runtime import devices

    if args.device is None:
        device = devices.for_rank(devices.default_device_type(), 0)
    else:
        device = devices.parse(args.device)
    devices.activate(device)
    kernels = select_kernels("auto", device)
    print_section("This machine", survey.capabilities(device))
    print_section("Optional packages", survey.optional_packages())
    failures = checks.run_all(kernels, device)
    back_end = resolve_kernels("auto", device)
    title = f"The {back_end} kernels against the reference on the CPU"
    print_section(title, {name: f"FAILED: {error}" if error else "ok" for name, error in failures.items()})
    if any(failures.values()):
        other = "another device" if back_end == "torch" else "FP8_DISTOPT_KERNELS=torch"
        print(f"Do not train with these kernels. Try {other}, and report this output.")
        return 1
    return 0
