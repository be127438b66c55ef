from common.run.log import describe_groups, describe_rotation
