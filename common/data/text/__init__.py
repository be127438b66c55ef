"""From rows to tokens and their targets."""
