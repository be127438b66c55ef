"""The comparisons behind every figure in the docs."""
