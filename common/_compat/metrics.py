from common.run.log.metrics import RunLog
