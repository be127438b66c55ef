"""Uploads offloaded weights a block ahead of their use, while the device computes."""

from collections.abc import Container

import torch

from .copies import Copier, Transfer


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Streamer:
    """Keeps two `units` of weights on the device: the one in use, and the next. `sources` are the offloaded weights.

    The units are the blocks in order, and then the head. Each upload gets a new device tensor, so a weight that
    something still holds is never overwritten. The next unit whose weights are `on_disk` is read further ahead, so
    that the disk works while blocks from faster places are used.
    """

    def __init__(self, uploads: Copier, units: list[list[str]], on_disk: Container[str] = ()) -> None:
        self.sources: dict[str, torch.Tensor] = {}
        self._uploads, self._units = uploads, units
        self._unit_of = {name: number for number, names in enumerate(units) for name in names}
        self._sent: dict[int, dict[str, Transfer]] = {}
        self._on_disk = [[name for name in names if name in on_disk] for names in units]
        self._read_last: list[str] = []

    def fetch(self, name: str) -> torch.Tensor:
        if not self._uploads.enabled or name not in self._unit_of:
            return self._uploads.upload(self.sources[name]).result()
        unit = self._unit_of[name]
        # After the head comes the last block again, for the backward pass.
        goes_back = in_backward() or unit == len(self._units) - 1
        following = max(0, unit - 1) if goes_back else unit + 1
        self.drop(keep=(unit, following))
        for wanted in (unit, following):
            if wanted not in self._sent:
                names = filter(self.sources.__contains__, self._units[wanted])
                self._sent[wanted] = {name: self._uploads.upload(self.sources[name]) for name in names}
        later = reversed(self._on_disk[:following]) if goes_back else self._on_disk[following + 1 :]
        if (ahead := next(filter(None, later), None)) and ahead is not self._read_last:
            self._uploads.read_ahead([self.sources[name] for name in ahead if name in self.sources])
            self._read_last = ahead
        return self._sent[unit][name].result()

    def drop(self, keep: tuple[int, ...] = ()) -> None:
        """Free the copies on the device. Call it before a source changes."""
        for unit in self._sent.keys() - set(keep):
            for transfer in self._sent.pop(unit).values():
                transfer.result()
