"""The arguments and output of `fp8-distopt doctor`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu, cuda:1, xpu or mps (default: the one that train uses)")


def run(args: argparse.Namespace) -> int:
    from fp8_distopt.doctor import checks, survey
    from fp8_distopt.kernels import resolve_kernels, select_kernels
    from fp8_distopt.runtime import devices

    if args.device is None:
        device = devices.for_rank(devices.default_device_type(), 0)
    else:
        device = devices.parse(args.device)
    devices.activate(device)
    kernels = select_kernels("auto", device)
    _print_section("This machine", survey.capabilities(device))
    _print_section("Optional packages", survey.optional_packages())
    failures = checks.run_all(kernels, device)
    back_end = resolve_kernels("auto", device)
    title = f"The {back_end} kernels against the reference on the CPU"
    _print_section(title, {name: f"FAILED: {error}" if error else "ok" for name, error in failures.items()})
    if any(failures.values()):
        other = "another device" if back_end == "torch" else "FP8_DISTOPT_KERNELS=torch"
        print(f"Do not train with these kernels. Try {other}, and report this output.")
        return 1
    return 0


def _print_section(title: str, rows: dict[str, str]) -> None:
    print(title, *(f"  {name:<20}{value}" for name, value in rows.items()), "", sep="\n", flush=True)
