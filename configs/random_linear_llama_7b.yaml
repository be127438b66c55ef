# LLaMA-7B on Alpaca by random linear layers, as in QRotaryTraining's example run.
#   accelerate launch train_random_linear.py --config configs/random_linear_llama_7b.yaml \
#       --output_dir outputs/random_linear_llama_7b

# Published (tune.sh in github.com/IMbackK/QRotaryTraining, the version with a budget of 3000).
model_name_or_path: huggyllama/llama-7b
dataset: tatsu-lab/alpaca
eval_dataset_size: 200
num_train_epochs: 3
max_instant_params: 3000  # millions
reshuffle_steps: 50
churn_percent: 100
frozen_dtype: int8
optim: adamw_8bit
learning_rate: 1.0e-6
per_device_train_batch_size: 2
per_device_eval_batch_size: 1
gradient_accumulation_steps: 4
gradient_checkpointing: true
eval_steps: 100

# Ours.
max_length: 1024  # the original limits only the prompt to this length
mixed_precision: bf16
