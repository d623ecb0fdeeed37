"""The state of PyTorch that surrounds a call on this thread."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch._C import DispatchKey, _TorchDispatchModeKey

_DEVICES = ("cpu", "cuda")
_PROXY, _FUNCTIONAL = _TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FUNCTIONAL
_PRE_DISPATCH = DispatchKey.PreDispatch


def is_recorded() -> bool:
    """Whether calls go into a graph. AOTAutograd's first pass counts, since it must agree."""
    return (
        torch._C._get_dispatch_mode(_PROXY) is not None
        or torch._C._get_dispatch_mode(_FUNCTIONAL) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def autocast_dtypes() -> dict[str, torch.dtype]:
    """For the devices on which autocast is on."""
    enabled = filter(torch.is_autocast_enabled, _DEVICES)
    return {device: torch.get_autocast_dtype(device) for device in enabled}


@contextlib.contextmanager
def autocast_as(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """It enters no block that would change nothing, since a tracer would record it."""
    current = autocast_dtypes()
    with contextlib.ExitStack() as stack:
        for device in _DEVICES:
            if current.get(device) != dtypes.get(device):
                dtype = dtypes.get(device)
                stack.enter_context(
                    torch.autocast(device, dtype, dtype is not None, cache_enabled=False)
                )
        yield


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return autocast_as({})
