"""An optimizer group's numbers, kept on each device where a kernel reads them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _numbers_of(group: Mapping[str, Any]) -> list[Any]:
    return [group["lr"], *group["betas"], group["eps"], group["weight_decay"]]


class GroupSettings:
    def __init__(self) -> None:
        #: For each device, the tensor and the numbers that were last written to it.
        self._copies: dict[torch.device, tuple[Tensor, list[Any]]] = {}

    def on(self, device: torch.device, group: Mapping[str, Any]) -> Tensor:
        """lr, both betas, eps and weight_decay, as they are now. It never waits for the device."""
        if is_capturing(device):
            self._check_capture(device, group)
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies[device] = (
                    torch.empty(5, dtype=torch.float64, device=device),
                    [None] * 5,
                )
        self._write(device, group)
        return self._copies[device][0]

    def refresh(self, group: Mapping[str, Any]) -> None:
        for device in self._copies:
            self._write(device, group)

    @torch.no_grad()
    def _write(self, device: torch.device, group: Mapping[str, Any]) -> None:
        tensor, written = self._copies[device]
        for at, number in enumerate(_numbers_of(group)):
            if isinstance(number, Tensor) and not number.is_cpu:
                tensor[at].copy_(number.reshape(()))
                written[at] = None
            elif written[at] != float(number):
                if is_capturing(device):
                    raise RuntimeError(
                        "opbridge.optim.AdamW: a setting changed during the capture, and each "
                        "replay would set it again. Step the scheduler outside of the graph."
                    )
                tensor[at].fill_(float(number))
                written[at] = float(number)

    def _check_capture(self, device: torch.device, group: Mapping[str, Any]) -> None:
        if not isinstance(group, LiveGroup):
            raise RuntimeError("opbridge.optim.AdamW: give capturable=True to capture its step.")
        if device not in self._copies:
            raise RuntimeError("opbridge.optim.AdamW: take one step before the capture.")
        if any(isinstance(x, Tensor) and x.device != device for x in _numbers_of(group)):
            raise RuntimeError(
                f"opbridge.optim.AdamW: a replay cannot read a setting that is a tensor outside "
                f"{device}. Move it there, or give a float."
            )


class LiveGroup(dict[str, Any]):
    """A group that sends each change to the device at once, since a replay runs no Python."""

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        self.settings = GroupSettings()

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self.settings.refresh(self)

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self.settings.refresh(self)

    def __ior__(self, other: Any) -> "LiveGroup":  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
