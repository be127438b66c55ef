from common.data.vision.processors import load_processor
