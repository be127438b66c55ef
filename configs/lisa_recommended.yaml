# LISA on GSM8K, with many blocks and frozen embeddings. For your own model and data, start from recommended.yaml.
#   accelerate launch train_lisa.py --config configs/lisa_recommended.yaml --output_dir outputs/lisa_recommended
# Ours: every value. The memory that frozen embeddings free goes into more blocks. For another model, raise
# lisa_n_layers as far as --dry_run allows; larger models want lower rates.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: openai/gsm8k
dataset_config: main
max_steps: 88
per_device_train_batch_size: 4
freeze_embeddings: true
sampler: shuffle
lisa_n_layers: 10
lisa_step_interval: 6
learning_rate: 3e-4
lr_scheduler_type: linear
