from common.run.launch import exit_codes
