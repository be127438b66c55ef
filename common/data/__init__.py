"""From the user's files to batches."""

from common.base import gather_rows

from .batches import Batch, Step, count_steps, evaluation_batches, training_steps
from .read.rows import BadRow
from .splits import Rows, Splits
from .text.text_data import load_text_data
from .vision.processors import load_processor
from .vision.vision_data import load_vision_data

__all__ = [
    "BadRow",
    "Batch",
    "Rows",
    "Splits",
    "Step",
    "count_steps",
    "evaluation_batches",
    "gather_rows",
    "load_processor",
    "load_text_data",
    "load_vision_data",
    "training_steps",
]
