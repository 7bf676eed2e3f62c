"""Which TensorRT can build on this machine."""

import importlib
from dataclasses import dataclass
from importlib.util import find_spec

from deploy_rcnn.errors import UserError
from deploy_rcnn.runtime.cuda import Gpu, find_gpu
from deploy_rcnn.runtime.engine_file import INSTALL_COMMANDS, LIBRARY_NAMES, TENSORRT, TENSORRT_RTX
from rcnn_plugins import OLDEST_CAPABILITY


class NoTensorRT(UserError):
    """Nothing here can build an engine."""


@dataclass(frozen=True)
class Toolchain:
    library: str
    version: str
    gpu: Gpu | None

    def __str__(self) -> str:
        return f"{LIBRARY_NAMES[self.library]} {self.version}"

    @property
    def why_no_plugins(self) -> str | None:
        if self.library == TENSORRT_RTX:
            return "TensorRT-RTX takes no plugins"
        if tuple(map(int, self.version.split(".")[:2])) < (10, 9):
            return f"{self} has no ahead-of-time plugins, which came with 10.9"
        if self.gpu and self.gpu.capability < OLDEST_CAPABILITY:
            return f"the plugins need compute capability {OLDEST_CAPABILITY / 10}, and this is a {self.gpu}"
        if find_spec("triton") is None:
            return "Triton, which compiles the plugins, is not installed (pip install triton, on Linux)"
        return None


def find_toolchain() -> Toolchain:
    """Full TensorRT where it has the GPU that it needs, or else TensorRT-RTX, which builds without one."""
    gpu, causes = find_gpu(), []
    for library in (TENSORRT, TENSORRT_RTX):
        name = LIBRARY_NAMES[library]
        if find_spec(library) is None:
            causes.append(f"{name} is not installed ({INSTALL_COMMANDS[library]})")
        elif library == TENSORRT and gpu is None:
            causes.append(f"{name} finds no GPU")
        else:
            try:
                return Toolchain(library, importlib.import_module(library).__version__, gpu)
            except (ImportError, OSError) as error:
                causes.append(f"{name} does not import ({error})")
    raise NoTensorRT(f"No engine can be built here: {', and '.join(causes)}. TensorRT-RTX builds even with no GPU.")
