from common.run.exits import exit_codes
