"""From rows with images to batches for chat and retrieval."""
