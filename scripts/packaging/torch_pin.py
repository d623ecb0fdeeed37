"""Gives a wheel its one dependency: the PyTorch minor version that it was built against."""

from collections.abc import Mapping
from importlib.metadata import version


def dynamic_metadata(field: str, settings: Mapping[str, object] | None = None) -> list[str]:
    major, minor = version("torch").split(".")[:2]
    return [f"torch=={major}.{minor}.*"]


def dynamic_wheel(field: str, settings: Mapping[str, object] | None = None) -> bool:
    """A wheel built from the sdist may need another version than the sdist's own metadata says."""
    return True
