# The recipe that reached the lowest loss for its time in docs/benchmarks.md. All values are ours.
# For another model keep about a fifth of the blocks active; larger models want lower rates.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: openai/gsm8k
dataset_config: main
max_steps: 96
per_device_train_batch_size: 4
freeze_embeddings: true
sampler: shuffle
lisa_n_layers: 6
lisa_step_interval: 4
learning_rate: 5e-4
lr_scheduler_type: linear
