"""From the user's files to batches."""

from .batches import Batch, Step, count_steps, training_steps
from .splits import Rows, Splits
from .text.text_data import load_text_data
from .vision.processors import load_processor
from .vision.vision_data import load_vision_data

__all__ = [
    "Batch",
    "Rows",
    "Splits",
    "Step",
    "count_steps",
    "load_processor",
    "load_text_data",
    "load_vision_data",
    "training_steps",
]
