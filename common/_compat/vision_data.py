from common.data.vision.vision_data import load_vision_data
