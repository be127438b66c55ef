from common.base.distributed import gather_rows, sum_over_ranks
