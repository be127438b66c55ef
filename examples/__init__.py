"""Worked forks. Run them from the top of the checkout, as in `accelerate launch -m examples.train_dpo`."""
