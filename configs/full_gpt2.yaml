# GPT2-small on Alpaca-GPT4 by full fine-tuning, after the LISA paper's set-up.
#   accelerate launch train_lisa.py --config configs/full_gpt2.yaml --output_dir outputs/full_gpt2

# Published (Pan et al., arXiv 2403.17919). The Hub copies of the model and the data are our choice.
model_name_or_path: openai-community/gpt2
dataset: vicgalle/alpaca-gpt4
num_train_epochs: 1
method: full

# Ours: untuned starting points.
learning_rate: 5.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
max_length: 1024
per_device_train_batch_size: 8
gradient_accumulation_steps: 16  # 128 rows a step on 1 GPU
mixed_precision: bf16
