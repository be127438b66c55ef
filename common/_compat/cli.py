from common.args.parsing import flag, parse_args, refuse_unused
