# Visual instruction tuning of SmolVLM, with layer-wise decay in the vision tower and an average of the weights.
#   accelerate launch train_vlm_layerdecay.py --config configs/vlm_chat_smolvlm.yaml \
#       --output_dir outputs/vlm_chat_smolvlm

# Published: InternVL's decay rate, from its retrieval recipe, and Libra's default EMA decay.
vision_layer_decay: 0.9
ema_decay: 0.99

# Ours: untuned starting points.
task: chat
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: HuggingFaceH4/llava-instruct-mix-vsft
eval_dataset_split: test
max_eval_samples: 256
image_size: 512
num_train_epochs: 1
language_layer_decay: 1.0
learning_rate: 2.0e-5
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_steps: 0.03
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
mixed_precision: bf16
dataloader_num_workers: 4
