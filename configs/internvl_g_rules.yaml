# Places InternVL-G's parameters where InternVL's own optimizer does. The first rule that matches wins.
# A rule matches whole parts of a name wherever they stand, so a leading `internvl.` makes no difference.
layer_rules:
  - {match: vision_model.embeddings, tower: vision, position: before}
  - {match: "vision_model.encoder.layers.{block}", tower: vision}
  - {match: clip_projector, tower: vision, position: after}

  - {match: query_tokens, tower: language, position: before}
  - {match: logit_scale, tower: language, position: before}
  - {match: qllama.model.embed_tokens, tower: language, position: before}
  - {match: "qllama.model.layers.{block}", tower: language}
  - {match: qllama, tower: language, position: after}  # what is left of it: the final norm and the head
  - {match: text_projection, tower: language, position: after}
  - {match: clip_projector2, tower: language, position: after}
  - {match: itm_head, tower: language, position: after}
