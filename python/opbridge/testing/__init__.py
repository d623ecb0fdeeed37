"""Checks for your own ops, for use from pytest or unittest."""

from opbridge.testing._check import check_op
from opbridge.testing._report import Report

__all__ = ["Report", "check_op"]
