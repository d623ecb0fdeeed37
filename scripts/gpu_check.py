"""Builds against the installed PyTorch, then tests and measures on a GPU, in order of value."""

import argparse
import dataclasses
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gpu_runner import Outcome, Step, run_steps

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build/gpu-check"

MOST_WORKERS = 12
NO_TESTS_COLLECTED = 5


@dataclasses.dataclass(frozen=True)
class Gpu:
    description: str
    capability: str
    gigabytes: float


@dataclasses.dataclass(frozen=True)
class Suite:
    """The tests that need a GPU in some files and folders."""

    name: str
    paths: Sequence[str]
    limit: float
    gigabytes_per_worker: float = 4


# Each suite leaves out the paths of those before it, so the last one is everything else.
SUITES = [
    Suite("kernels", ["tests/library", "tests/bridge", "tests/patching"], 150),
    Suite(
        "graphs",
        [
            "tests/cuda/test_compiled.py",
            "tests/cuda/test_graphs.py",
            "tests/compiler",
            "tests/formulas",
        ],
        240,
    ),
    Suite("captures", ["tests/cuda/test_captures.py"], 150),
    Suite("environments", ["tests/cuda/test_environments.py"], 240, gigabytes_per_worker=12),
    Suite("other-tests", ["tests"], 180),
]


def build_step() -> Step:
    # The checkout's own environment has an editable install, which PYTHONPATH could not override.
    if (ROOT / ".venv/bin/python").exists():
        return Step("build", ["scripts/build", "-DOPBRIDGE_CUDA=ON"], 540, is_required=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    places = [f"--config-settings=build-dir={WORK / 'cmake'}", f"--target={WORK / 'site'}"]
    command = [sys.executable, "-m", "pip", "install", "-v", "--upgrade", *offline, *places, "."]
    return Step("build", command, 540, {"CMAKE_ARGS": "-DOPBRIDGE_CUDA=ON"}, is_required=True)


def pytest_command(workers: int) -> list[str]:
    """Always with workers, since only a worker can be replaced when a test breaks its context."""
    spread = [f"--numprocesses={workers}", "--dist=worksteal", "--max-worker-restart=1000"]
    reports = ["--verbose", "--color=no", "--tb=short", "--show-capture=stderr", "--durations=5"]
    options = ["--gpu-only", "-p", "no:cacheprovider", "-o", "faulthandler_timeout=100"]
    return [sys.executable, "-m", "pytest", *options, *spread, *reports]


def workers_for(gpu: Gpu, gigabytes_each: float) -> int:
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores, MOST_WORKERS, int(gpu.gigabytes / gigabytes_each)))


def suite_steps(gpu: Gpu) -> Iterator[Step]:
    taken: list[str] = []
    for suite in SUITES:
        command = pytest_command(workers_for(gpu, suite.gigabytes_per_worker))
        command += [*(f"--ignore={path}" for path in taken), *suite.paths]
        yield Step(
            suite.name,
            command,
            suite.limit,
            {"OMP_NUM_THREADS": "1"},
            empty_status=NO_TESTS_COLLECTED,
        )
        taken += suite.paths


def benchmark_step(name: str, limit: float, script: str, *options: str) -> Step:
    return Step(name, [sys.executable, f"benchmarks/{script}", *options], limit, has_figures=True)


def sanitizer_step(gpu: Gpu, tool: str, tests: str) -> Step:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--target-processes", "all", "--report-api-errors", "no"]
    command += ["--kernel-name", "regex=fused|scale|opbridge"]
    command += pytest_command(min(4, workers_for(gpu, 12)))
    command += ["tests/cuda", "tests/library/test_gpu.py", "-k", tests]
    # Without the caching allocator, a read past a tensor's end is past its allocation.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    return Step(tool, command, 240, environment)


def plan(gpu: Gpu) -> dict[str, list[Step]]:
    """The groups of steps, the most valuable first."""
    cuda = "--device=cuda"
    return {
        "build": [build_step()],
        "tests": list(suite_steps(gpu)),
        "benchmarks": [
            benchmark_step("time-calls", 60, "calls.py", cuda),
            benchmark_step("time-kernels", 240, "bundled_ops.py", cuda, "--dtypes=bfloat16"),
            benchmark_step("time-head", 180, "loss_head.py", cuda),
            benchmark_step("time-patch", 120, "finetuning.py", cuda, "--random", "--no-compile"),
            benchmark_step("time-graphs", 240, "cuda_graphs.py"),
            benchmark_step("time-llama", 360, "llama_step.py", cuda),
        ],
        "sanitizer": [
            sanitizer_step(gpu, "memcheck", "every_tiling or each_form or many_rows"),
            sanitizer_step(gpu, "racecheck", "every_tiling"),
        ],
    }


def select(groups: dict[str, list[Step]], names: Collection[str]) -> list[Step]:
    """The steps and groups that are named, or else all, in the plan's order."""
    return [
        step
        for group, steps in groups.items()
        for step in steps
        if not names or group in names or step.name in names
    ]


def find_gpu() -> Gpu:
    """Asks another process, so that this one holds no CUDA context while steps are timed."""
    code = (
        "import torch; gpu = torch.cuda.get_device_properties(0); "
        "print(f'{gpu.name}, PyTorch {torch.__version__}', f'{gpu.major}.{gpu.minor}', "
        "gpu.total_memory / 1e9, sep='\\n')"
    )
    probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if probe.returncode != 0:
        cause = probe.stderr.strip().rpartition("\n")[2]
        sys.exit(f"gpu-check: PyTorch can use no GPU, so nothing was checked.\n  {cause}")
    description, capability, gigabytes = probe.stdout.splitlines()[-3:]
    return Gpu(description, capability, float(gigabytes))


def prepare_process(gpu: Gpu) -> None:
    os.chdir(ROOT)
    search_path = filter(None, [str(WORK / "site"), os.environ.get("PYTHONPATH")])
    os.environ.update(
        TORCH_CUDA_ARCH_LIST=gpu.capability,
        PYTHONPATH=os.pathsep.join(search_path),
        PYTHONPYCACHEPREFIX=str(WORK / "bytecode"),
        PYTHONUNBUFFERED="1",
    )
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def seconds(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def parse_options() -> argparse.Namespace:
    groups = plan(Gpu(description="", capability="", gigabytes=0))
    listing = "groups, their steps, and each step's limit in seconds:\n" + "\n".join(
        f"  {group:12}" + ", ".join(f"{step.name} {step.limit}" for step in steps)
        for group, steps in groups.items()
    )
    parser = argparse.ArgumentParser(
        "gpu-check",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="STEP", help="a step or a group; default: all")
    parser.add_argument("--out", type=Path, default=WORK / "results", help="the results' folder")
    parser.add_argument("--budget", type=seconds, default=math.inf, help="seconds for all steps")
    parser.add_argument("--limit", type=seconds, help="seconds for each step, in place of its own")
    options = parser.parse_args()
    if unknown := [name for name in options.names if not select(groups, [name])]:
        parser.error(f"there is no step called {unknown[0]!r}. These are the {listing}")
    return options


def conclude(outcomes: dict[str, Outcome], folder: Path) -> None:
    print(f"\nThe results and the log are in {folder}.")
    if remaining := [name for name, outcome in outcomes.items() if not outcome.is_good]:
        sys.exit(f"To run what did not pass: scripts/gpu-check {' '.join(remaining)}")


def main() -> None:
    start = time.monotonic()
    options = parse_options()
    folder = options.out.resolve()
    gpu = find_gpu()
    prepare_process(gpu)
    steps = select(plan(gpu), options.names)
    steps = [dataclasses.replace(step, limit=options.limit or step.limit) for step in steps]
    conclude(run_steps(steps, folder, start + options.budget, gpu.description), folder)


if __name__ == "__main__":
    main()
