"""What nvcc's flags mean to the C++ compiler that builds device code for the emulator."""

import os
import re
from collections.abc import Iterator, Sequence

#: Each takes a value, and is spelled as the C++ compiler wants it.
_KEPT = {
    "-D": "-D",
    "--define-macro": "-D",
    "-U": "-U",
    "--undefine-macro": "-U",
    "-I": "-I",
    "--include-path": "-I",
    "-isystem": "-isystem",
    "--system-include": "-isystem",
    "-include": "-include",
    "--pre-include": "-include",
    "-Xcompiler": "",
    "--compiler-options": "",
}
_TARGETS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code")
#: These only tune, check or describe the device's machine code. The first kind take a value.
_TUNING_WITH_VALUE = re.compile(
    r"-O|-t|-Xptxas|-Xcudafe|-Werror|-ccbin|-rdc|--?(optimize|threads|ptxas-options|Werror|std"
    r"|compiler-bindir|relocatable-device-code|maxrregcount|fmad|prec-div|prec-sqrt"
    r"|diag-suppress)"
)
_TUNING = re.compile(
    r"-[gGwv]|-W[\w-]+|--?(ftz=false|lineinfo|generate-line-info|debug|device-debug|restrict"
    r"|disable-warnings|res-usage|resource-usage|extra-device-vectorization"
    r"|(expt-)?(relaxed-constexpr|extended-lambda))"
)


def emulation_flags(caller: str, cuda_flags: Sequence[str]) -> list[str]:
    flags: list[str] = []
    architectures: list[int] = []
    for option, value in _options(caller, cuda_flags):
        if option in _TARGETS:
            architectures += map(int, re.findall(r"(?:sm|compute)_(\d+)", value))
        elif option in _KEPT:
            flags += [_KEPT[option] + item for item in value.split(",")]
    return [f"-D__CUDA_ARCH__={10 * max(architectures, default=90)}", *flags]


def _options(caller: str, cuda_flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A value follows its option after a space or `=`, or at once if the option is one letter."""
    words = map(os.fsdecode, cuda_flags)
    for word in words:
        option, has_value, value = word.partition("=")
        if _takes_value(option):
            yield option, value if has_value else next(words, "")
        elif _takes_value(word[:2]):
            yield word[:2], word[2:]
        elif not _TUNING.fullmatch(word):
            raise ValueError(
                f"{caller}: nvcc's '{word}' is not emulated. Leave it out of cuda_flags when "
                "emulate=True."
            )


def _takes_value(option: str) -> bool:
    return option in _KEPT or option in _TARGETS or bool(_TUNING_WITH_VALUE.fullmatch(option))
