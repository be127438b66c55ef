"""What the training scripts share: moving data, tensors and files.

Names without a leading underscore are stable. The others are shared between these modules only, and may change.
"""
