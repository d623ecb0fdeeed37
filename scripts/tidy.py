"""Runs clang-tidy once over each C and C++ source that is named, in the units that CMake builds."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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


def check(unit: Path) -> bool:
    # Sources that CMake does not build, such as the examples, borrow a neighbour's flags.
    flags = [f"-I{ROOT}/kernels/include", "-Wno-unknown-warning-option", "-fno-caret-diagnostics"]
    command = ["clang-tidy", f"-p={BUILD}", "--quiet", *(f"--extra-arg={flag}" for flag in flags)]
    return subprocess.run([*command, str(unit)]).returncode == 0


def main() -> None:
    unit_of = {member: unit for unit in configure() for member in members(unit)}
    sources = [Path(name).resolve() for name in sys.argv[1:]]
    units = {unit_of.get(source, source) for source in sources}
    largest_first = sorted(units, key=lambda unit: -len(members(unit)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        sys.exit(not all(list(pool.map(check, largest_first))))


if __name__ == "__main__":
    main()
