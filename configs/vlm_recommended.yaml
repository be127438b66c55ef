# Trains every weight of a vision-language chat model, with the linear layers of both towers in turns.
#   accelerate launch train_vlm_layerdecay.py --config configs/vlm_recommended.yaml \
#       --model_name_or_path MODEL --dataset DATA --output_dir outputs/mine
# Ours: every value, tried on SmolVLM-256M. Wider models want a lower rate.
optim: adafactor
optimizer_state: keep
max_instant_params: 15%linear
sampler: shuffle
reshuffle_steps: 1
train_embeddings: true
learning_rate: 1.0e-4
vision_layer_decay: 0.8
language_layer_decay: 0.9
lr_scheduler_type: linear
warmup_steps: 0.05
mixed_precision: auto
