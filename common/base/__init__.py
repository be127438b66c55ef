"""What any module may import: errors, atomic files, collectives, devices and progress bars."""

from .distributed import gather_rows, sum_over_ranks
from .errors import RunError, UsageError

__all__ = ["RunError", "UsageError", "gather_rows", "sum_over_ranks"]
