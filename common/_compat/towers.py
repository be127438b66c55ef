from common.optim.towers import Place, locate_parameters, placement_notes, tower_blocks
