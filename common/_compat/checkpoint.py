from common.run.checkpoint.checkpoints import Checkpoints
