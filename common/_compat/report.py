from common.run.log.report import describe_groups, describe_rotation
