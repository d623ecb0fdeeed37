"""Plugins for pytest that keep one bad test from costing the results of the others."""

import os

import pytest


class ContextGuard:
    """Fails the test that leaves the CUDA context unusable, and goes on in a new process.

    After a device assertion or an illegal address, every CUDA call of the process fails. So the
    worker reports the test and exits, and pytest-xdist starts another for the remaining tests.
    A run without workers stops instead. `check` raises if the context is unusable.
    """

    def __init__(self, check):
        self.check = check
        self.culprits = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if item.nodeid not in self.culprits:
            try:
                self.check()
            except RuntimeError as error:
                _blame(report, error)
        return report

    def pytest_runtest_logreport(self, report):
        """Runs in the worker, and again in the process that leads the workers."""
        if getattr(report, "broke_context", False):
            self.culprits.add(report.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item):
        result = yield
        if item.nodeid in self.culprits:
            # The reports have been sent. Destructors would only call CUDA again.
            if hasattr(item.config, "workerinput"):
                os._exit(1)
            item.session.shouldfail = "the CUDA context is lost; pass -n 1 to go on in such a case"
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem, report):
        """The worker's exit is no second failure. A teardown that passed is never counted."""
        if crashitem in self.culprits:
            report.when, report.outcome, report.longrepr = "teardown", "passed", None


def _blame(report, error):
    own_failure = f"{report.longreprtext}\n\n" if report.failed else ""
    report.longrepr = f"{own_failure}This test left the CUDA context unusable: {error}"
    report.outcome = "failed"
    report.broke_context = True
    vars(report).pop("wasxfail", None)


class EarlyFailures:
    """Prints each failure at once, since a run that is killed never reaches its summary."""

    def __init__(self, config):
        self.config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if report.failed and terminal and not hasattr(self.config, "workerinput"):
            terminal.write_line(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstderr}")
            terminal.flush()

    pytest_collectreport = pytest_runtest_logreport
