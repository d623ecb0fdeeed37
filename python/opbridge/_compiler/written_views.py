"""Steers how tracing describes an op that writes a view."""

import contextlib
import importlib
from collections.abc import Iterator

from torch import fx


@contextlib.contextmanager
def views_as_copies(wanted: bool = True) -> Iterator[None]:
    """Makes tracing give an op that writes a view a copy of it, which is then put back.

    Otherwise it names the view by its place in the storage. That is wrong if the traced tensor did
    not start at 0, or if PyTorch runs the call on a tensor that lies otherwise.
    """
    with contextlib.ExitStack() as stack:
        for package, suffix in [("_inductor", ""), ("_export", "_for_export")] if wanted else []:
            config = importlib.import_module(f"torch.{package}.config")
            stack.enter_context(config.patch(f"enable_auto_functionalized_v2{suffix}", False))
        yield


def names_a_place(node: fx.Node) -> bool:
    return "_all_bases" in node.kwargs and any(
        key.endswith("_storage_offset") for key in node.kwargs
    )


def writes_a_list(node: fx.Node) -> bool:
    schema = getattr(getattr(node.target, "default", node.target), "_schema", None)
    arguments = schema.arguments if schema else ()
    return any(each.is_write and each.type.kind() == "ListType" for each in arguments)
