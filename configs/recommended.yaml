# Trains every weight of any language model, with little more memory than the weights take.
#   accelerate launch train_random_linear.py --config configs/recommended.yaml \
#       --model_name_or_path MODEL --dataset DATA --output_dir outputs/mine
# Ours: every value, tuned on SmolLM2-135M.
optim: adafactor
optimizer_state: keep
max_instant_params: 15%linear
sampler: shuffle
reshuffle_steps: 1
train_embeddings: true
embedding_lr_scale: 1.5
# For a model 576 wide that learns a new language. For others, start from 0.25 / hidden_size; see the README.
learning_rate: 1.5e-3
lr_scheduler_type: polynomial
lr_scheduler_kwargs: {power: 0.5}
warmup_steps: 0.04
mixed_precision: auto
