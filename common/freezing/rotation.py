"""Which modules train at which step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .weights import Weights


@dataclass
class Rotation:
    """Modules that take turns at training. A period is the `interval` steps from one draw to the next."""

    modules: dict[str, list[str]]  # each with the names of its parameters
    always: list[str]  # the parameters that train throughout
    interval: int
    draw: Callable[[int], list[str]]  # the modules of a period, counted from 0
    foreseeable: bool = True  # False if `draw` depends on how training goes, and not on the period alone

    @classmethod
    def from_sequence(
        cls, modules: dict[str, list[str]], always: list[str], interval: int, start: Callable[[], Iterator[list[str]]]
    ) -> "Rotation":
        """For draws that build on each other. They are made when needed; to go back, `start` is called again."""
        draws, position, drawn = start(), -1, list[str]()

        def draw(period: int) -> list[str]:
            nonlocal draws, position, drawn
            if period < position:
                draws, position = start(), -1
            while position < period:
                drawn, position = next(draws), position + 1
            return drawn

        return cls(modules, always, interval, draw)

    def switches_at(self, step: int) -> bool:
        return (step - 1) % self.interval == 0

    def drawn_at(self, step: int) -> list[str]:
        return self.draw((step - 1) // self.interval)

    def parameters_of(self, drawn: list[str] | dict[str, list[str]]) -> list[str]:
        """All that trains along with the modules `drawn`."""
        return self.always + [name for module in drawn for name in self.modules[module]]

    def active(self, weights: Weights, step: int) -> list[str]:
        """The modules that really train now, in the order in which they were drawn if that is known."""
        active = [module for module, names in self.modules.items() if not weights.masters.keys().isdisjoint(names)]
        drawn = self.drawn_at(step) if self.foreseeable else []
        return drawn if set(drawn) == set(active) else active
