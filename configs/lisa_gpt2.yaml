# GPT2-small on Alpaca-GPT4 by LISA, after the LISA paper's set-up.
#   accelerate launch train_lisa.py --config configs/lisa_gpt2.yaml --output_dir outputs/lisa_gpt2

# Published (Pan et al., arXiv 2403.17919). The Hub copies of the model and the data are our choice.
model_name_or_path: openai-community/gpt2
dataset: vicgalle/alpaca-gpt4
num_train_epochs: 1
lisa_n_layers: 2

# Ours: untuned starting points.
lisa_step_interval: 10  # the paper searches 1 to 80
learning_rate: 5.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
max_length: 1024
per_device_train_batch_size: 8
gradient_accumulation_steps: 16  # 128 rows a step on 1 GPU
mixed_precision: bf16
