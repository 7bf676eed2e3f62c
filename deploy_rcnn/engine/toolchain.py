"""Which TensorRT can build on this machine."""

import importlib
import logging
from dataclasses import dataclass, replace
from importlib.util import find_spec

from deploy_rcnn.errors import UserError
from deploy_rcnn.runtime.cuda import JETSONS, Gpu
from deploy_rcnn.runtime.engine_file import LIBRARY_NAMES, TENSORRT, TENSORRT_RTX
from deploy_rcnn.runtime.installation import find_installation
from rcnn_plugins import OLDEST_CAPABILITY

log = logging.getLogger(__name__)

AMPERE = 80
RTX_CAPABILITIES = (80, 86, 89, 120, 121)  # on 7.5 it has no FP32 matrix product


class NoTensorRT(UserError):
    """Nothing here can build an engine."""


@dataclass(frozen=True)
class Toolchain:
    library: str
    version: str
    gpu: Gpu | None  # this machine's
    other_gpu: int | None = None  # the compute capability, times ten, to build for instead
    version_compatible: bool = False

    def __str__(self) -> str:
        return f"{LIBRARY_NAMES[self.library]} {self.version}"

    def aimed_at(self, capability: float | None, version_compatible: bool) -> "Toolchain":
        """For another GPU or for later versions, where this library offers that."""
        if capability is not None and not 0 < capability < 100:
            raise UserError(f"--for-gpu is a compute capability, such as 8.9, not {capability}.")
        other = round(10 * capability) if capability else None
        other = None if self.gpu and other == self.gpu.capability else other
        if self.library == TENSORRT_RTX and version_compatible:
            raise UserError("--version-compatible needs full TensorRT. TensorRT-RTX's engines load in its own version.")
        if self.library == TENSORRT_RTX and other not in (None, *RTX_CAPABILITIES):
            listed = ", ".join(str(each / 10) for each in RTX_CAPABILITIES)
            raise UserError(f"TensorRT-RTX builds for compute capability {listed}, not {capability}.")
        portable = not other or not self.gpu or (min(other, self.gpu.capability) >= AMPERE and other not in JETSONS)
        if self.library == TENSORRT and not portable:
            raise UserError(
                "TensorRT builds for another GPU only if both have compute capability 8.0 or more, and never for a "
                "Jetson. Build on the GPU that is to run it."
            )
        return replace(self, other_gpu=other, version_compatible=version_compatible)

    @property
    def runs_here(self) -> bool:
        """Full TensorRT serves another GPU with an engine for all from Ampere on, this one included."""
        return self.gpu is not None and (self.library == TENSORRT or not self.other_gpu)

    @property
    def plugin_capability(self) -> int | None:
        if self.other_gpu:
            return AMPERE
        return self.gpu.capability if self.gpu else None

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
    installation = find_installation()
    gpu, causes, mismatched = installation.gpu, [], []
    for library in (TENSORRT, TENSORRT_RTX):
        name = LIBRARY_NAMES[library]
        if find_spec(library) is None:
            causes.append(f"{name} is not installed ({installation.install_command(library)})")
        elif library == TENSORRT and gpu is None:
            causes.append(f"{name} finds no GPU")
        elif mismatch := installation.mismatch(library):
            mismatched.append(mismatch)
            causes.append(f"{mismatch.cause} ({mismatch.remedy})")
        else:
            try:
                version = importlib.import_module(library).__version__
            except (ImportError, OSError) as error:
                causes.append(f"{name} does not import ({error})")
                continue
            for mismatch in mismatched:
                log.warning("%s builds the engine, since %s", name, mismatch)
            return Toolchain(library, version, gpu)
    raise NoTensorRT(f"No engine can be built here: {', and '.join(causes)}. TensorRT-RTX builds even with no GPU.")
