"""Compiles every Triton launch that the back end can make for one GPU, with none present.

Run as a program, in a process without TRITON_INTERPRET. Prints one JSON record per launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fp8_distopt import devices
from fp8_distopt.kernels import gpu
from fp8_distopt.kernels.interface import MatrixTable
from fp8_distopt.layout import CHUNK
from fp8_distopt.recipes import E4M3, E5M2
from tests.kernels.test_step import STORED, make_coefficients, make_shard

CPU = torch.device("cpu")


def make_every_launch():
    for stored in STORED:
        shard = make_shard(stored, torch.ones(37, CHUNK), [0] * 37, CPU)
        gpu.adam(shard, make_coefficients(shard), torch.zeros(4))
        if shard.fp8_format:
            gpu.recast(shard, torch.ones(4))
        elif shard.weight is shard.master:
            gpu.sum_squares(shard.grad, shard.grad.new_zeros(37))
    data = torch.zeros(4096, dtype=torch.uint8)
    gpu.transpose(data, data.clone(), MatrixTable.build([(0, 0, 64, 64)], CPU))
    for fmt, dtype, orientations in [
        (E4M3, torch.bfloat16, (True, True)),
        (E5M2, torch.bfloat16, (True, True)),
        (E4M3, torch.float32, (True, False)),
        (E5M2, torch.float16, (False, True)),
    ]:
        gpu.quantize(torch.ones(64, 64, dtype=dtype), fmt, data=orientations[0], transposed=orientations[1])
        gpu.dequantize(data, torch.ones(()), fmt, dtype)


def compile_launch(target, kernel, arguments, constants):
    """Specializes on the arguments as a real launch does, with Triton's own binder."""
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    constants |= gpu.COMPILER_OPTIONS
    options, signature, constexprs, attributes = kernel._pack_args(
        backend, constants, *binder(*arguments, **constants)
    )
    return triton.compile(ASTSource(kernel, signature, constexprs, attributes), target, options.__dict__)


def inspect_nvidia(compiled):
    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return {
        "wide_loads": len(
            re.findall(r"ld\.global\S*\.(v4\.[bfu]32|v2\.[bfu]64|v8\.b32|v4\.b64|v2\.b32)", ptx)
        ),
        "narrow_accesses": len(re.findall(r"(ld|st)\.global\.[bu](8|16)\b", ptx)),
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))) + ptx.count("st.local"),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "hardware_cast": bool(re.search(r"cvt\.rn\.satfinite\.e[45]m[32]x2\.f32", ptx)),
        "inexact": bool(re.search(r"fma\.rn\.f32|div\.(full|approx)|sqrt\.approx", ptx)),
    }


def inspect_amd(compiled):
    assembly = compiled.asm["amdgcn"]
    return {
        "wide_loads": len(re.findall(r"(global|buffer)_load_dwordx[24]", assembly)),
        "narrow_accesses": len(re.findall(r"(global|buffer)_(load|store)_u?(byte|short)", assembly)),
        "spilled": int(re.search(r"\.vgpr_spill_count:\s+(\d+)", assembly)[1]),
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", assembly)[1]),
    }


def main(architecture):
    is_nvidia = architecture.startswith("sm_")
    target = GPUTarget("cuda", int(architecture[3:]), 32) if is_nvidia else GPUTarget("hip", architecture, 64)

    def compile_instead(kernel, _programs, *arguments, **constants):
        compiled = compile_launch(target, kernel, arguments, constants)
        record = {
            "kernel": kernel.__name__,
            "casts": "HARDWARE" in constants and torch.uint8 in dtypes(arguments),
        }
        offsets = re.findall(r"tt\.addptr .*, tensor<([\dx]+)xi32> loc", compiled.asm["ttir"])
        record["offsets_32_bit"] = [shape for shape in offsets if not shape.endswith("x1")]
        print(json.dumps(record | (inspect_nvidia if is_nvidia else inspect_amd)(compiled)))

    capability = divmod(target.arch, 10) if is_nvidia else None
    with (
        mock.patch.object(gpu, "launch", compile_instead),
        mock.patch.object(devices, "compute_capability", lambda _: capability),
    ):
        make_every_launch()


def dtypes(arguments):
    return [argument.dtype for argument in arguments if isinstance(argument, torch.Tensor)]


if __name__ == "__main__":
    main(sys.argv[1])
