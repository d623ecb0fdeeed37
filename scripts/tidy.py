"""Runs clang-tidy once over each C and C++ source that is named, in the units that CMake builds."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
BUILD = ROOT / "build/lint"


def configure() -> list[Path]:
    """Returns the units. clang-tidy would read a source again for each CPU level that it has."""
    command = ["cmake", "--preset=release", f"-B{BUILD}", "-DOPBRIDGE_CUDA=OFF"]
    subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    database = BUILD / "compile_commands.json"
    entries = sorted(json.loads(database.read_text()), key=lambda entry: level(entry["command"]))
    units = {entry["file"]: entry for entry in entries}
    database.write_text(json.dumps(list(units.values())))
    return list(map(Path, units))


def level(command: str) -> list[str]:
    return re.findall(r"-march=\S+", command)


def members(unit: Path) -> list[Path]:
    names = re.findall(r'^#include "(.*\.cpp)"', unit.read_text(), re.MULTILINE)
    return [ROOT / name for name in names]


def folder_of(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"{package} is not installed. Run scripts/setup test lint.")
    return Path(spec.origin).parent


def check(unit: Path, is_built: bool) -> bool:
    # clang-tidy comes without omp.h.
    gcc_headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    flags = [f"-idirafter{gcc_headers}", "-Wno-unknown-warning-option", "-fno-caret-diagnostics"]
    command = ["clang-tidy", "--quiet", str(unit), *(f"--extra-arg={flag}" for flag in flags)]
    if is_built:
        return subprocess.run([*command, f"-p={BUILD}"]).returncode == 0
    # The examples, and the modules that tests build as a user would.
    foreign = [folder_of("tvm_ffi"), folder_of("torch"), BUILD]  # The first has the newest DLPack.
    flags = [f"-I{ROOT / folder}" for folder in (".", "kernels/include", "bridge/include")]
    flags += [f"-isystem{folder}/include" for folder in foreign]
    flags += ["-std=c++20"] if unit.suffix == ".cpp" else []
    return subprocess.run([*command, "--", *flags]).returncode == 0


def main() -> None:
    built = configure()
    unit_of = {member: unit for unit in built for member in members(unit)}
    sources = [Path(name).resolve() for name in sys.argv[1:]]
    units = {unit_of.get(source, source) for source in sources}
    largest_first = sorted(units, key=lambda unit: -len(members(unit)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(lambda unit: check(unit, unit in built), largest_first))))


if __name__ == "__main__":
    main()
