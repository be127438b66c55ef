# Trains every weight of a vision-language chat model, a few linear layers of both towers at a time.
#   accelerate launch -q train_vlm_layerdecay.py --config configs/vlm_recommended.yaml \
#       --model_name_or_path MODEL --dataset DATA --output_dir outputs/mine
# Ours: every value. See "The recommended recipe" in docs/methods.md. For retrieval, give --learning_rate.
optim: spectral
optimizer_state: keep
max_instant_params: 15%linear
sampler: shuffle
reshuffle_steps: 1
train_embeddings: true
learning_rate: auto
vision_layer_decay: 0.8
language_layer_decay: 0.9
lr_scheduler_type: linear
mixed_precision: auto
