"""Runs steps one at a time, and writes down each result before the next step starts."""

import contextlib
import enum
import os
import re
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

RESULTS, FIGURES, LOG = "results.md", "figures.md", "steps.log"

# Runs its arguments beside a watcher, which kills their process group once standard input closes.
# So a step ends with the runner, even if that is killed with no chance to clean up.
_WATCHED = 'exec 3<&0; ({ read -r _ <&3; kill -KILL 0; } &); exec "$@" </dev/null 3<&-'


class Outcome(enum.Enum):
    PASSED = "passed"
    EMPTY = "nothing to run"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    INTERRUPTED = "INTERRUPTED"
    NOT_RUN = "NOT RUN"

    @property
    def is_good(self) -> bool:
        return self in (Outcome.PASSED, Outcome.EMPTY)


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    #: In seconds.
    limit: float
    environment: Mapping[str, str] = field(default_factory=dict)
    #: Whether later steps run only if this one passes.
    is_required: bool = False
    #: Whether it prints Markdown tables that are to be kept.
    has_figures: bool = False
    #: The exit status with which the command says that it found nothing to do.
    empty_status: int | None = None


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    seconds: float = 0.0
    output: str = ""


def run_steps(
    steps: Sequence[Step], folder: Path, deadline: float, title: str
) -> dict[str, Outcome]:
    """Adds to the files in `folder`. No step runs past `deadline`, a `time.monotonic()`."""
    folder.mkdir(parents=True, exist_ok=True)
    _publish(folder / RESULTS, f"\n{title}\n\n| Step | Result | Seconds | |\n|---|---|---|---|")
    outcomes: dict[str, Outcome] = {}
    obstacle = ""
    for step in steps:
        left = deadline - time.monotonic()
        obstacle = obstacle or ("the budget is spent" if left <= 0 else "")
        if obstacle:
            result = Result(Outcome.NOT_RUN, output=obstacle)
        else:
            result = _run(step, min(step.limit, left), folder / LOG)
            obstacle = _obstacle_after(step, result.outcome)
        _record(step, result, folder)
        outcomes[step.name] = result.outcome
    return outcomes


def _obstacle_after(step: Step, outcome: Outcome) -> str:
    if outcome is Outcome.INTERRUPTED:
        return "the check was interrupted"
    return f"{step.name} did not pass" if step.is_required and not outcome.is_good else ""


def _run(step: Step, limit: float, log_path: Path) -> Result:
    start = time.monotonic()
    with log_path.open("a+b", buffering=0) as log:
        log.write(f"\n>>> {step.name}\n".encode())
        first_byte = log.tell()
        with _started(step, log.fileno()) as process:
            outcome = _wait(step, process, limit)
        log.seek(first_byte)
        return Result(outcome, time.monotonic() - start, log.read().decode(errors="replace"))


@contextlib.contextmanager
def _started(step: Step, log: int) -> Iterator[subprocess.Popen[bytes]]:
    """When the block ends, so has all that the step started."""
    with subprocess.Popen(
        ["sh", "-c", _WATCHED, step.name, *step.command],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env={**os.environ, **step.environment},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            _kill_session(process.pid)


def _wait(step: Step, process: subprocess.Popen[bytes], limit: float) -> Outcome:
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return Outcome.TIMED_OUT
    except KeyboardInterrupt:
        return Outcome.INTERRUPTED
    return {step.empty_status: Outcome.EMPTY, 0: Outcome.PASSED}.get(status, Outcome.FAILED)


def _kill_session(leader: int) -> None:
    """The leader's process group is not enough: Ninja gives each compiler a group of its own."""
    patience = time.monotonic() + 10
    while (groups := set(_live_groups(leader))) and time.monotonic() < patience:
        for group in groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        time.sleep(0.01)


def _live_groups(leader: int) -> Iterator[int]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):  # The process has just gone.
            after_name = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2]
            state, _, group, session = after_name.split()[:4]
            if int(session) == leader and state != b"Z":
                yield int(group)


def _record(step: Step, result: Result, folder: Path) -> None:
    remark = _remark(result).replace("|", "/")
    cells = [step.name, result.outcome.value, f"{result.seconds:.0f}", remark]
    _publish(folder / RESULTS, f"| {' | '.join(cells)} |")
    if step.has_figures and (tables := _tables(result.output)):
        _publish(folder / FIGURES, f"\n## {step.name}: {result.outcome.value}\n{tables}\n")


def _remark(result: Result) -> str:
    """The totals of pytest and compute-sanitizer, or else the last words of a step that failed."""
    totals = re.findall(r"^=+ (\d+ \w+.*) in [\d.]+s", result.output, re.MULTILINE)[-1:]
    totals = totals or _tests_so_far(result.output)
    totals += re.findall(r"(?:ERROR|RACECHECK) SUMMARY: .*", result.output)[-1:]
    if totals or result.outcome.is_good:
        return ", ".join(totals)
    return result.output.strip().rpartition("\n")[2][:160]


def _tests_so_far(output: str) -> list[str]:
    verdicts = Counter(re.findall(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) ", output, re.MULTILINE))
    return [f"{count} {verdict.lower()}" for verdict, count in verdicts.items()]


def _tables(output: str) -> str:
    lines = re.findall(r"^(?:### |\|).*", output, re.MULTILINE)
    return "\n".join(f"\n{line}\n" if line.startswith("#") else line for line in lines)


def _publish(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        print(text, file=file)
    print(text, flush=True)
