from common.run.log.layer_norms import layer_norms
