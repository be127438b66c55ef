# Trains every weight of any language model, with little more memory than the weights take, and no rate to choose.
#   accelerate launch -q train_random_linear.py --config configs/recommended.yaml \
#       --model_name_or_path MODEL --dataset DATA --output_dir outputs/mine
# Ours: every value. See "The recommended recipe" in docs/methods.md.
optim: spectral
learning_rate: auto
lr_scheduler_type: polynomial
lr_scheduler_kwargs: {power: 0.5}
optimizer_state: keep
max_instant_params: 15%linear
sampler: shuffle
reshuffle_steps: 1
train_embeddings: true
embedding_lr_scale: 0.5
mixed_precision: auto
min_steps: 40
replay_weight: 1
load_best_model_at_end: true
compare_with_base: true
