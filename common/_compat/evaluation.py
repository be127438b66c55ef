from common.model.evaluation import score_retrieval, score_text, score_with_ema
