# InternVL's image-text retrieval recipe on Flickr30K, applied to a CLIP model.
#   accelerate launch --config_file configs/accelerate/multi_gpu.yaml --num_processes 8 \
#       train_vlm_layerdecay.py --config configs/vlm_retrieval_flickr30k.yaml \
#       --output_dir outputs/vlm_retrieval_flickr30k

# Published (internvl_stage2_finetune_flickr_364_bs1024_ep10.sh in github.com/OpenGVLab/InternVL).
task: retrieval
vision_layer_decay: 0.9
language_layer_decay: 0.9
learning_rate: 1.0e-6
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_steps: 100
num_train_epochs: 10
mixed_precision: bf16

# Ours. The original trains InternVL-14B at 364 px on 32 GPUs.
model_name_or_path: openai/clip-vit-large-patch14-336
dataset: AnyModal/flickr30k
text_column: original_alt_text  # the five original captions
skip_bad_rows: true  # any caption longer than the model's positions; --max_length 77 cuts those instead
eval_dataset_split: validation
per_device_train_batch_size: 128  # the published 1,024 rows a step on 8 GPUs; accumulation would add no negatives
gradient_checkpointing: true
dataloader_num_workers: 4
