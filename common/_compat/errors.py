from common.base.errors import RunError, UsageError
