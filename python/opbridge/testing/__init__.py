"""Checks for your own ops, for use from pytest or unittest."""

from opbridge.testing._check import check_op

__all__ = ["check_op"]
