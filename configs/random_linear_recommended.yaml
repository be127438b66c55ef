# Random linear layers on GSM8K, with Adam and frozen embeddings. For your own data, start from recommended.yaml.
#   accelerate launch train_random_linear.py --config configs/random_linear_recommended.yaml \
#       --output_dir outputs/random_linear_recommended
# Ours: every value, tuned for this model. Larger models want lower rates; on a GPU, join as many rows in a batch as
# --dry_run allows.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: openai/gsm8k
dataset_config: main
max_steps: 52
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
# Leave this out if memory allows: the weights come out the same, and sooner.
gradient_checkpointing: true
max_instant_params: 10%
sampler: shuffle
reshuffle_steps: 4
# Momentum would still hold most of a period's last gradients when the switch drops it.
adam_beta1: 0.0
learning_rate: 1e-3
lr_scheduler_type: linear
