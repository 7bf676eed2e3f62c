"""Compiling a plugin's kernel to PTX, with or without a GPU."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from rcnn_plugins.plugin import COMPILE_OPTIONS, Launch, Plugin, Spec

# The oldest PTX version that Triton can write for each architecture. A driver refuses PTX that is newer than itself.
PTX_VERSIONS = {75: 78, 80: 78, 86: 78, 89: 78, 90: 80}


class Ptx(NamedTuple):
    entry: str
    text: str
    threads: int
    shared_bytes: int


def architecture_for(capability: int) -> int:
    """What to compile for. PTX also runs on later GPUs, except for 90, which Triton compiles as Hopper-only."""
    return capability if capability in PTX_VERSIONS else max(c for c in PTX_VERSIONS if c < min(capability, 90))


def compile_ptx(plugin: Plugin, inputs: Sequence[Spec], launch: Launch, architecture: int) -> Ptx:
    types = [f"*{spec.dtype}" for spec in inputs] + ["i32"] * len(launch.scalars)
    types += [f"*{spec.dtype}" for spec in launch.outputs]
    signature = dict(zip(plugin.kernel.arg_names, types + ["constexpr"] * len(launch.constants), strict=True))
    # TensorRT aligns its buffers. Saying so lets Triton use 16-byte loads.
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if kind.startswith("*")}
    compiled = triton.compile(
        triton.compiler.ASTSource(plugin.kernel, signature, launch.constants, aligned),
        target=GPUTarget("cuda", architecture, 32),
        options={"num_warps": launch.warps, "ptx_version": PTX_VERSIONS[architecture], **COMPILE_OPTIONS},
    )
    entry = compiled.metadata.name
    return Ptx(entry, _trimmed(compiled.asm["ptx"], entry, len(types)), 32 * launch.warps, compiled.metadata.shared)


def _trimmed(ptx: str, entry: str, arguments: int) -> str:
    """Without the scratch pointers that Triton appends to the arguments, which these kernels never read; and without
    the debugging sections, which would put this machine's paths into the engine."""
    ptx = re.sub(rf"({entry}_param_{arguments - 1}),[^)]*\)", r"\1\n)", ptx, count=1)
    ptx = re.sub(r"\.section\s+\.debug_\w+\s*\{[^}]*\}", "", ptx)
    return re.sub(r"(?m)^\s*\.(loc|file)\s.*\n|[ \t]*//.*$", "", ptx)
