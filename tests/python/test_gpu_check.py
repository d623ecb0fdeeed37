"""scripts/gpu-check, with stand-ins for its steps and for the CUDA context."""

import importlib
import math
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from support import ROOT

SCRIPTS = ROOT / "scripts"
LONG = 600


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("gpu_runner")


@pytest.fixture
def check(runner):
    return importlib.import_module("gpu_check")


@pytest.fixture
def plan(check):
    return check.plan(check.Gpu("A stand-in", "9.0", gigabytes=30))


@pytest.fixture
def run(runner, tmp_path):
    def run_steps(*steps, budget=math.inf):
        runner.run_steps(steps, tmp_path, time.monotonic() + budget, "A title")
        return rows(tmp_path)

    return run_steps


def python(code, *arguments):
    return [sys.executable, "-Suc", textwrap.dedent(code), *map(str, arguments)]


def rows(folder):
    """The name, result and remark of each step."""
    lines = (folder / "results.md").read_text().splitlines()
    cells = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("| ")]
    return [(row[1], row[2], row[4]) for row in cells if row[1] != "Step"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_steps_keep_their_order_however_they_are_named(check, plan):
    def names(*wanted):
        return " ".join(step.name for step in check.select(plan, wanted))

    assert names() == (
        "build kernels graphs captures environments other-tests "
        "time-calls time-kernels time-head time-patch time-graphs time-llama memcheck racecheck"
    )
    assert names("sanitizer", "time-llama", "build") == "build time-llama memcheck racecheck"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["kernel"], "no step called 'kernel'"), (["--budget=0"], "0 is not a positive number")],
)
def test_bad_arguments_are_named(arguments, message):
    result = subprocess.run([SCRIPTS / "gpu-check", *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    assert message in result.stderr


def test_each_file_of_tests_is_in_one_step(plan):
    def takes(step, file):
        places = {str(place) for place in (file, *file.parents)}
        is_ignored = any(f"--ignore={place}" in step.command for place in places)
        return not is_ignored and not places.isdisjoint(step.command)

    files = [file.relative_to(ROOT) for file in ROOT.glob("tests/**/test_*.py")]
    for file in [*files, Path("tests/cuda/test_new.py"), Path("tests/new/test_new.py")]:
        assert sum(takes(step, file) for step in plan["tests"]) == 1, file


def test_only_a_required_step_stops_the_later_ones(runner, run, tmp_path):
    steps = [
        runner.Step("a", python("raise SystemExit('first\\nx | y')"), LONG),
        runner.Step("b", ["echo", "$(exit) fine"], LONG, is_required=True),
        runner.Step("c", python("raise SystemExit(5)"), LONG, empty_status=5),
        runner.Step("e", ["false"], LONG, is_required=True),
        runner.Step("f", ["echo", "too late"], LONG),
    ]
    assert run(*steps) == [
        ("a", "FAILED", "x / y"),
        ("b", "passed", ""),
        ("c", "nothing to run", ""),
        ("e", "FAILED", ""),
        ("f", "NOT RUN", "e did not pass"),
    ]
    log = (tmp_path / "steps.log").read_text()
    assert log == "\n>>> a\nfirst\nx | y\n\n>>> b\n$(exit) fine\n\n>>> c\n\n>>> e\n"


def test_a_step_ends_at_its_limit(runner, run):
    steps = runner.Step("slow", ["sleep", str(LONG)], 0.05), runner.Step("next", ["true"], LONG)
    assert run(*steps) == [("slow", "TIMED OUT", ""), ("next", "passed", "")]


def test_the_budget_ends_a_step_and_starts_no_other(runner, run):
    steps = runner.Step("slow", ["sleep", str(LONG)], LONG), runner.Step("next", ["true"], LONG)
    slow, after = run(*steps, budget=0.1)
    assert slow[1] in ("TIMED OUT", "NOT RUN")
    assert after == ("next", "NOT RUN", "the budget is spent")


def test_nothing_that_a_step_started_outlives_it(runner, run, tmp_path):
    code = """
        import os, subprocess
        for move in None, os.setpgrp:
            print(subprocess.Popen(["sleep", "600"], preexec_fn=move).pid)
    """
    run(runner.Step("parent", python(code), LONG))
    children = (tmp_path / "steps.log").read_text().split()[2:]
    assert [is_running(int(pid)) for pid in children] == [False, False]


def test_tables_are_kept_and_a_second_run_adds_to_the_first(runner, run, tmp_path):
    table = "### Times\n\n| Op |\n|---|\n| add |"
    run(runner.Step("first", ["echo", f"a warning\n{table}"], LONG, has_figures=True))
    assert [row[0] for row in run(runner.Step("next", ["echo", table], LONG))] == ["first", "next"]
    assert (tmp_path / "figures.md").read_text().strip() == f"## first: passed\n\n{table}"


@pytest.mark.parametrize(
    ("how", "later_rows"), [(signal.SIGKILL, []), (signal.SIGINT, ["INTERRUPTED", "NOT RUN"])]
)
def test_a_kill_keeps_the_results_and_ends_the_step(tmp_path, how, later_rows):
    code = """
        import math, pathlib, signal, sys
        from gpu_runner import Step, run_steps
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow = ["sh", "-c", "echo $$ started; exec sleep 600"]
        steps = [Step("a", ["true"], 600), Step("b", slow, 600), Step("c", ["true"], 600)]
        run_steps(steps, pathlib.Path(sys.argv[1]), math.inf, "A title")
    """
    log = tmp_path / "steps.log"
    with subprocess.Popen(python(code, tmp_path), cwd=SCRIPTS, stdout=subprocess.PIPE) as process:
        wait_until(lambda: log.exists() and "started" in log.read_text())
        process.send_signal(how)
        assert b"| a | passed |" in process.stdout.read()
    assert [row[1] for row in rows(tmp_path)] == ["passed", *later_rows]
    wait_until(lambda: not is_running(int(log.read_text().split()[-2])))


STAND_IN = """
import os
from gpu_plugins import ContextGuard, EarlyFailures

def synchronize():
    if "FAULT" in os.environ:
        raise RuntimeError(os.environ["FAULT"])

def pytest_addoption(parser):
    parser.addoption("--gpu-only", action="store_true")

def pytest_configure(config):
    config.pluginmanager.register(ContextGuard(synchronize))
    config.pluginmanager.register(EarlyFailures(config))
"""

POISONERS = """
import os

def test_before():
    assert "FAULT" not in os.environ

def test_silent():
    os.environ["FAULT"] = "an illegal address"

def test_between():
    assert "FAULT" not in os.environ

def test_loud():
    os.environ["FAULT"] = "a device assertion"
    raise ValueError("its own " + "words")

def test_after():
    assert "FAULT" not in os.environ
"""

KILLED = """
import os, signal

def test_wrong():
    raise ValueError("its own " + "words")

def test_right():
    assert os.getpid() > 0

def test_the_run_is_killed():
    while "PASSED" not in open(os.environ["LOG"]).read():
        os.sched_yield()
    os.kill(os.getppid(), signal.SIGKILL)
"""


@pytest.fixture
def run_tests(check, runner, run, tmp_path):
    """Runs pytest as a step does, but with no PyTorch. Returns the step's row and the log."""

    def run_file(text, workers=1):
        shutil.copy(ROOT / "tests/support/gpu_plugins.py", tmp_path)
        (tmp_path / "conftest.py").write_text(STAND_IN)
        (tmp_path / "test_it.py").write_text(text)
        log = tmp_path / "steps.log"
        command = [*check.pytest_command(workers), "-p", "xdist", os.fspath(tmp_path)]
        environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "LOG": str(log)}
        (row,) = run(runner.Step("tests", command, LONG, environment))
        return row, log.read_text()

    return run_file


def test_a_poisoned_context_costs_one_test(run_tests):
    row, log = run_tests(POISONERS)
    assert row == ("tests", "FAILED", "2 failed, 3 passed")
    silent, loud = log.partition("= FAILURES =")[2].split("_ test_loud _")
    assert "_ test_silent _" in silent
    assert "left the CUDA context unusable: an illegal address" in silent
    assert "ValueError: its own words" in loud
    assert "left the CUDA context unusable: a device assertion" in loud


def test_a_poisoned_context_stops_a_run_that_has_no_workers(run_tests):
    row, log = run_tests(POISONERS, workers=0)
    assert row == ("tests", "FAILED", "1 failed, 1 passed")
    assert "the CUDA context is lost" in log


def test_tests_that_are_killed_leave_their_failures_and_counts(run_tests):
    row, log = run_tests(KILLED)
    assert row == ("tests", "FAILED", "1 failed, 1 passed")
    assert "ValueError: its own words" in log
    assert "= FAILURES =" not in log
