# LISA for LLaMA-2-7B on one 12 GB GPU. Add --dry_run to see the planned GPU memory and RAM.
#   accelerate launch train_lisa.py --config configs/lisa_llama2_7b_12gb.yaml --output_dir outputs/lisa_llama2_7b_12gb

# Published (Pan et al., arXiv 2403.17919). The Hub copies of the model and the data are our choice.
model_name_or_path: meta-llama/Llama-2-7b-hf
dataset: vicgalle/alpaca-gpt4
num_train_epochs: 1
lisa_n_layers: 2

# Ours: what makes it fit.
max_length: 1024
max_batch_tokens: 1024  # short rows share a micro-batch
per_device_eval_batch_size: 1
mixed_precision: bf16
gradient_checkpointing: true
optim: adamw_8bit
frozen_dtype: nf4
freeze_embeddings: true

# Ours: untuned starting points.
lisa_step_interval: 10
learning_rate: 5.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
per_device_train_batch_size: 1
gradient_accumulation_steps: 128  # with the line above, 128 rows a step
