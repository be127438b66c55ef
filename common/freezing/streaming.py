"""Brings weights from the host to the device a block ahead of their use, while the device computes."""

from typing import Any

import torch

from .storage import PIECE


def streams_of(device: torch.device) -> Any:
    """`torch.cuda` or its like. None where the host computes, and nothing needs to be copied."""
    return torch.get_device_module(device) if device.type in ("cuda", "xpu") else None


class Streamer:
    """Keeps two `units` of weights on the device: the one in use, and the next. `sources` are the weights on the host.

    The units are the blocks in order, and then the head. A copy goes through one of two pinned buffers, on a stream
    of its own. Each gets new device tensors from the computing stream, so one that is still in use is never
    overwritten.
    """

    def __init__(self, device: torch.device, units: list[list[str]], block_bytes: int) -> None:
        self.sources: dict[str, torch.Tensor] = {}
        self._device, self._units, self._streams = device, units, streams_of(device)
        self._unit_of = {name: number for number, names in enumerate(units) for name in names}
        self._sent: dict[int, tuple[dict[str, torch.Tensor], Any]] = {}  # by unit: its tensors, and their arrival
        if self._streams:
            self._copying = self._streams.Stream(device)
            pinned = device.type != "cpu"
            buffers = [torch.empty(block_bytes or PIECE, dtype=torch.uint8, pin_memory=pinned) for _ in range(2)]
            self._staging = [(buffer, self._streams.Event()) for buffer in buffers]  # each with its last copy's end

    def fetch(self, name: str) -> torch.Tensor:
        if not self._streams or name not in self._unit_of:
            return self.sources[name].to(self._device)
        unit = self._unit_of[name]
        # After the head comes the last block again, for the backward pass.
        goes_back = torch._C._current_graph_task_id() != -1 or unit == len(self._units) - 1
        following = max(0, unit - 1) if goes_back else unit + 1
        self.forget(keep=(unit, following))
        for wanted in (unit, following):
            if wanted not in self._sent:
                self._send(wanted)
        tensors, arrival = self._sent[unit]
        self._streams.current_stream(self._device).wait_event(arrival)
        return tensors[name]

    def forget(self, keep: tuple[int, ...] = ()) -> None:
        """Drop the copies on the device. Call it whenever a source changes."""
        for unit in self._sent.keys() - set(keep):
            # Its memory goes back to the computing stream, which must not use it while a copy is still writing.
            self._streams.current_stream(self._device).wait_event(self._sent[unit][1])
            del self._sent[unit]

    def _send(self, unit: int) -> None:
        names = [name for name in self._units[unit] if name in self.sources]
        tensors = {name: torch.empty_like(self.sources[name], device=self._device) for name in names}
        self._copying.wait_stream(self._streams.current_stream(self._device))  # for that memory's last user
        free = self._next_buffer()
        for name in names:
            source, target = (t.view(-1).view(torch.uint8) for t in (self.sources[name], tensors[name]))
            while len(source):
                free = free if len(free) else self._next_buffer()
                size = min(len(source), len(free))
                free[:size].copy_(source[:size])
                with self._streams.stream(self._copying):
                    target[:size].copy_(free[:size], non_blocking=True)
                self._staging[0][1].record(self._copying)
                source, target, free = source[size:], target[size:], free[size:]
        arrival = self._streams.Event()
        arrival.record(self._copying)
        self._sent[unit] = tensors, arrival

    def _next_buffer(self) -> torch.Tensor:
        self._staging.reverse()
        buffer, last_copy = self._staging[0]
        last_copy.synchronize()
        return buffer
