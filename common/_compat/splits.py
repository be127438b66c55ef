from common.data.splits import Rows, Splits
