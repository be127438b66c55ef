from common.model.recompute import tune_blocks
