"""Which CUDA the driver supports, which one each library was built for, and the pip line that makes them agree.

Only major versions matter: a library for CUDA 12.9 runs on a driver for 12.6, and on one for 13, but not the reverse.
"""

import runpy
import sys
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from deploy_rcnn.runtime.cuda import JETSONS, Gpu, driver_cuda, find_gpu

TORCH, ONNX_RUNTIME, TENSORRT, TENSORRT_RTX = "torch", "onnxruntime", "tensorrt", "tensorrt_rtx"
CUDA_MAJORS = (12, 13)
TURING = 75  # CUDA 13 has no code for the GPUs before it

# The default builds of these releases are for that CUDA. The extras in pyproject.toml have the same bounds.
TORCH_RELEASES = {12: "torch>=2.10,<2.11", 13: "torch>=2.11"}
ONNX_RUNTIME_RELEASES = {12: "onnxruntime-gpu[cuda,cudnn]>=1.23,<1.27", 13: "onnxruntime-gpu[cuda,cudnn]>=1.28"}


@dataclass(frozen=True)
class Mismatch:
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. To fix it: {self.remedy}"


@dataclass(frozen=True)
class Installation:
    gpu: Gpu | None
    driver_cuda: str | None
    # For each library that pip installed, by module name, its CUDA version. A CPU build has none, and two builds that
    # were installed over each other have two. A TensorRT that came with the system is not listed.
    builds: dict[str, tuple[str, ...]]
    python: tuple[int, int]
    platform: str  # such as linux-x86_64

    def install_command(self, module: str) -> str:
        """For a package that is missing: its build for this machine."""
        package = module.replace("_", "-").replace(".", "-")
        if module == TENSORRT and self._is_jetson:
            return "sudo apt install nvidia-jetpack, and use an environment made with --system-site-packages"
        if self._newest in CUDA_MAJORS:
            if module in (TENSORRT, TENSORRT_RTX):
                return f"pip install {package}-cu{self._newest}"
            if module == ONNX_RUNTIME and self._has_onnx_runtime_for_gpu:
                return f'pip install "{ONNX_RUNTIME_RELEASES[self._shared]}"'
            if module in (TORCH, "torchvision") and self._has_torch_for_gpu:
                return f'pip install "{TORCH_RELEASES[self._shared]}" torchvision'
        return f"pip install {package}"

    def mismatch(self, module: str) -> Mismatch | None:
        """What keeps an installed library from this machine's GPU, as far as versions tell."""
        if not self.gpu or not self._newest or module not in (TORCH, ONNX_RUNTIME, TENSORRT, TENSORRT_RTX):
            return None
        cause = self._cause(module, self._newest) if module in self.builds else None
        return Mismatch(cause, self._reinstall_command(module)) if cause else None

    def why_onnx_runtime_has_no_gpu(self) -> Mismatch:
        """For when its CUDA provider has failed to start."""
        cause = f"{ONNX_RUNTIME} cannot start its CUDA provider"
        torch = self.mismatch(TORCH) if self.builds.get(TORCH) else None  # whose CUDA libraries it uses
        return self.mismatch(ONNX_RUNTIME) or torch or Mismatch(cause, self._reinstall_command(ONNX_RUNTIME))

    def why_tensorrt_does_not_start(self, library: str) -> Mismatch:
        """For a null builder or runtime, which is all that TensorRT's bindings give when CUDA fails to initialise."""
        builds = " and ".join(self.builds.get(library, ()))
        cause = f"{library}{f' for CUDA {builds}' if builds else ''} cannot initialise CUDA"
        if not self.gpu or not self.driver_cuda:
            return Mismatch(f"{cause}, as there is no usable GPU", "see whether nvidia-smi finds one")
        remedy = f"see that the GPU has free memory, and else {self._reinstall_command(library)}"
        return self.mismatch(library) or Mismatch(f"{cause} on a driver for CUDA {self.driver_cuda}", remedy)

    def _cause(self, module: str, newest: int) -> str | None:
        majors = self._majors(module)
        if not majors:
            return f"{module} is a build for the CPU alone"
        built = f"{module} is built for CUDA {' and '.join(self.builds[module])}"
        if min(majors) > newest and self.gpu and self.gpu.capability < TURING and newest in CUDA_MAJORS:
            return f"{built}, which does not support the {self.gpu}"
        if min(majors) > newest:
            return f"{built}, and the driver supports only CUDA {self.driver_cuda}"
        if module == ONNX_RUNTIME and majors != [self._shared] and self._majors(TORCH):
            return f"{built}, and shares cuDNN with torch, which needs CUDA {self._shared} here"
        if module == TORCH and majors != [self._shared] and self._majors(ONNX_RUNTIME):
            return f"{built}, and shares cuDNN with onnxruntime, which on Python 3.10 is built only for CUDA 12"
        return None

    def _reinstall_command(self, module: str) -> str:
        if self._newest not in CUDA_MAJORS:
            return "update the NVIDIA driver to one for CUDA 12 or later"
        if module == TORCH and not self._has_torch_for_gpu:
            return f"install a build for CUDA {self._shared} from {'NVIDIA' if self._is_jetson else 'PyTorch'}'s site"
        if module == TORCH:  # forced, since the two CUDAs' cuDNN and NCCL packages overwrite each other's files
            return self.install_command(module).replace("install", "install --force-reinstall")
        if module == ONNX_RUNTIME and not self._has_onnx_runtime_for_gpu:
            return "use an engine, since pip has no onnxruntime for this machine's GPU"
        if module == ONNX_RUNTIME:
            old = ["onnxruntime", "onnxruntime-gpu"]
        else:  # each is four packages, and those for both CUDAs hold the same files
            package = module.replace("_", "-")
            builds = [f"{package}-cu{major}" for major in self._majors(module)]
            old = [package, *(build + part for build in builds for part in ("", "-libs", "-bindings"))]
        return f"pip uninstall -y {' '.join(old)} && {self.install_command(module)}"

    def _majors(self, module: str) -> list[int]:
        return [_major(version) for version in self.builds.get(module, ())]

    @property
    def _newest(self) -> int | None:
        """The newest CUDA that both the driver and the GPU support."""
        if not self.driver_cuda:
            return None
        return min(_major(self.driver_cuda), 12 if self.gpu and self.gpu.capability < TURING else CUDA_MAJORS[-1])

    @property
    def _shared(self) -> int:
        """The CUDA for both PyTorch and ONNX Runtime. PyTorch is the larger, so it stays where it can."""
        limit = 12 if self.python < (3, 11) else CUDA_MAJORS[-1]
        return max(CUDA_MAJORS[0], min(limit, self._newest or limit, *self._majors(TORCH)))

    @property
    def _is_jetson(self) -> bool:
        return self.gpu is not None and self.gpu.capability in JETSONS

    @property
    def _has_torch_for_gpu(self) -> bool:
        return self.platform == "linux-x86_64" or self._is_arm_server_on_cuda_13

    @property
    def _has_onnx_runtime_for_gpu(self) -> bool:
        return self.platform in ("linux-x86_64", "win-amd64") or self._is_arm_server_on_cuda_13

    @property
    def _is_arm_server_on_cuda_13(self) -> bool:
        return self.platform == "linux-aarch64" and not self._is_jetson and self._shared == 13


def find_installation() -> Installation:
    """It reads the packages' files, and imports none of them: they are slow to import, and may be what is broken."""
    builds = {
        TORCH: _recorded_cuda(["torch"], "torch/version.py", "cuda"),
        ONNX_RUNTIME: _recorded_cuda(
            ["onnxruntime-gpu", "onnxruntime"], "onnxruntime/capi/build_and_package_info.py", "cuda_version"
        ),
        **{
            library: tuple(str(major) for major in CUDA_MAJORS if _distribution(f"{library}_cu{major}_libs")) or None
            for library in (TENSORRT, TENSORRT_RTX)
        },
    }
    if bindings := _distribution("cuda-bindings"):
        builds["cuda.bindings"] = (".".join(bindings.version.split(".")[:2]),)
    installed = {module: versions for module, versions in builds.items() if versions is not None}
    return Installation(find_gpu(), driver_cuda(), installed, sys.version_info[:2], sysconfig.get_platform())


def _recorded_cuda(packages: list[str], file: str, variable: str) -> tuple[str, ...] | None:
    """From the file of constants that a package's build wrote. None if there is no such package."""
    for distribution in filter(None, map(_distribution, packages)):
        if (path := Path(str(distribution.locate_file(file)))).is_file():
            version = runpy.run_path(str(path)).get(variable)
            return (str(version),) if version else ()
    return None


def _distribution(package: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return None


def _major(version: str) -> int:
    return int(version.partition(".")[0])
