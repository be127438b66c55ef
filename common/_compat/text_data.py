from common.data.text.text_data import load_text_data
