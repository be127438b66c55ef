from common.freezing.gradients import reduce_gradients
