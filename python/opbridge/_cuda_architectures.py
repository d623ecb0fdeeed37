"""Which GPUs ``load_source`` builds for."""

import os
import re
from collections.abc import Sequence

import torch

#: C++20 needs CUDA 12, so nvcc need not be asked about GPUs up to this one.
_KNOWN_TO_EVERY_NVCC = 90

#: The names that PyTorch takes in place of versions.
_FAMILIES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


def architecture_flags(cuda_flags: Sequence[str]) -> list[str]:
    """For TORCH_CUDA_ARCH_LIST, or else for this machine's GPUs, or else for sm_80 and later."""
    names = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split() or ["native"]
    # What nvcc's own -arch=native means must show in the flags, which key the cache.
    if any(str(flag).rpartition("=")[2] == "native" for flag in cuda_flags) and _local_versions():
        names.append("native")
    flags = (flag for name in names for version in _versions(name) for flag in _flags(version))
    return list(dict.fromkeys(flags))


def _local_versions() -> list[str]:
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return sorted({f"{major}.{minor}" for major, minor in capabilities})


def _versions(name: str) -> list[str]:
    if name == "native":
        return _local_versions() or ["8.0+PTX"]
    family = name.removesuffix("+PTX")
    if family not in _FAMILIES:
        return [name]
    suffix = name.removeprefix(family)
    return (_FAMILIES[family].removesuffix(suffix) + suffix).split()


def _stand_in(gpu: int) -> int | None:
    """For a GPU that is newer than nvcc, the latest before it: the driver compiles that PTX."""
    known = torch.ops.opbridge._nvcc_architectures() if gpu > _KNOWN_TO_EVERY_NVCC else []
    return None if gpu in known else max((each for each in known if each < gpu), default=None)


def _flags(version: str) -> list[str]:
    parts = re.fullmatch(r"(\d+)\.?(\d[af]?)(\+PTX)?", version)
    if parts is None:
        raise ValueError(
            f"load_source: TORCH_CUDA_ARCH_LIST has '{version}'. Give versions, as in "
            f"'8.0 9.0+PTX', or 'native', or any of {', '.join(_FAMILIES)}."
        )
    if older := _stand_in(int(parts[1] + parts[2][0])):
        return [f"-gencode=arch=compute_{older},code=compute_{older}"]
    number = parts[1] + parts[2]
    codes = ["sm", "compute"] if parts[3] else ["sm"]
    return [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]
