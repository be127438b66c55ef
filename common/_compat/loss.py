from common.model.loss import TargetLoss
