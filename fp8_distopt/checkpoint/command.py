"""`fp8-distopt export`. torch is imported only after the arguments are checked, which keeps --help fast."""

import argparse
from pathlib import Path

from fp8_distopt.errors import CheckpointError, ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a folder that save_checkpoint() or train wrote")
    parser.add_argument("out", type=Path, help="the .safetensors file to write")
    parser.add_argument(
        "--dtype",
        choices=("fp32", "bf16", "fp8"),
        default="fp32",
        help="master weights in fp32 or bf16, or FP8 weights with their scales (default: %(default)s)",
    )
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def run(args: argparse.Namespace) -> int:
    if args.out.is_dir():
        raise ConfigError(
            f"'{args.out}' is a folder; name a file, such as '{args.out / 'model.safetensors'}'"
        )
    if args.out.exists() and not args.force:
        raise ConfigError(f"'{args.out}' exists; name another file, or pass --force")

    from fp8_distopt.checkpoint.export import export_tensors, write_safetensors

    try:
        tensors, metadata = export_tensors(args.checkpoint, args.dtype)
    except CheckpointError as error:
        raise ConfigError(str(error)) from error
    write_safetensors(args.out, tensors, metadata)
    print(f"Wrote {len(tensors)} tensors, {args.out.stat().st_size:,} bytes, to {args.out}")
    return 0
