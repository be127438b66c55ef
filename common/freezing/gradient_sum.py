"""Gradient accumulation in fp32, whatever a weight's dtype."""

import torch


class GradientSum:
    """One parameter's gradient over the micro-batches of a step. It stays sparse for as long as its terms are."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self.shape, self.device = shape, device
        self.total: torch.Tensor | None = None
        self.reached = False  # by this process's rows. FSDP hands over zeros for the others

    def zeros(self) -> torch.Tensor:
        """A tensor in which to build a term on the compute device."""
        return torch.zeros(self.shape, dtype=torch.float32, device=self.device)

    def open_total(self) -> torch.Tensor | None:
        """The sum so far, if the compute device can add to it in place."""
        return None if self.total is None or self.total.is_sparse else self.total

    def add(self, term: torch.Tensor) -> None:
        """Takes over `term`, without a copy if it is in fp32."""
        if term.is_sparse:
            term = term.float().coalesce()
        if self.total is None:
            self.total = term.float()
        elif not self.total.is_sparse:
            self.total.add_(term)
        else:
            self.total = (self.total + term).coalesce() if term.is_sparse else term.float().add_(self.total)

    def take(self) -> torch.Tensor | None:
        total, self.total, self.reached = self.total, None, False
        return total
