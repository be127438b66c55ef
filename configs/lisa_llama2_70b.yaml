# LLaMA-2-70B on Alpaca-GPT4 by LISA, after the LISA paper's set-up.
#   accelerate launch --config_file configs/accelerate/fsdp2.yaml --num_processes 8 \
#       train_lisa.py --config configs/lisa_llama2_70b.yaml --output_dir outputs/lisa_llama2_70b

# Published (Pan et al., arXiv 2403.17919). The Hub copies of the model and the data are our choice.
model_name_or_path: meta-llama/Llama-2-70b-hf
dataset: vicgalle/alpaca-gpt4
num_train_epochs: 1
lisa_n_layers: 4

# Ours: untuned starting points.
lisa_step_interval: 10  # the paper searches 1 to 80
learning_rate: 5.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
max_length: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 16  # 128 rows a step on 8 GPUs
mixed_precision: bf16
gradient_checkpointing: true
fsdp: true
