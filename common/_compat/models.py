from common.model.loading import empty_model, load_config, load_model, load_tokenizer
