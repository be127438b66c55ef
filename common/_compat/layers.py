from common.freezing.layers import find_blocks, find_linear_layers, parameters_outside
