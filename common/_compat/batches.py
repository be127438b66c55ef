from common.data.batches import Batch, Step, count_steps, training_steps
