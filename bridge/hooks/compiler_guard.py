"""Keeps torch.compile from running code that it made for earlier signatures."""

import gc
import json
import sys
from collections.abc import Callable
from typing import Any, NoReturn

_MARK = "+opbridge-"
#: Each gives a digest of more that tracing may see. The package opbridge adds one for its formulas.
digests: list[Callable[[], str]] = []


def after_load(state: str) -> None:
    torch = sys.modules.get("torch")
    if torch is None:
        return
    facts = json.loads(state)
    _extend_cache_key(torch.compiler.config, facts["digest"])
    if facts["reloaded"] and "torch._dynamo" in sys.modules:
        torch.compiler.reset()
        _stop_pending_backwards()


def _extend_cache_key(config: Any, digest: str) -> None:
    """The disk caches know an op only by name, and so miss a changed shape rule or backward.

    Assigning the tag would reach one thread, and be lost to the user's own assignment. A property
    extends whatever value is in force. Each config module has a class of its own.
    """

    def tag(module: Any) -> str:
        own: str = module.__getattr__("cache_key_tag")
        return own.partition(_MARK)[0] + _MARK + digest + "".join(each() for each in digests)

    type(config).cache_key_tag = property(tag)


def _stop_pending_backwards() -> None:
    """A compiled backward calls ops by name, and would run new kernels on an old forward."""

    def stop(_gradients: object) -> NoReturn:
        raise RuntimeError(
            "opbridge: a kernel module was reloaded after this compiled forward ran, so its "
            "backward may no longer match. Run the forward again."
        )

    for node in gc.get_objects():
        if type(node).__name__ == "CompiledFunctionBackward":
            node.register_prehook(stop)
