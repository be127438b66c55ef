# InternVL's retrieval recipe with all of its 1,024 rows contrasted on one 24 GB GPU.
#   accelerate launch train_vlm_layerdecay.py --config configs/vlm_retrieval_flickr30k_24gb.yaml \
#       --output_dir outputs/vlm_retrieval_flickr30k_24gb

# Published (internvl_stage2_finetune_flickr_364_bs1024_ep10.sh in github.com/OpenGVLab/InternVL).
task: retrieval
vision_layer_decay: 0.9
language_layer_decay: 0.9
learning_rate: 1.0e-6
weight_decay: 0.05
lr_scheduler_type: cosine
warmup_steps: 100
num_train_epochs: 10

# Ours. The original trains InternVL-14B at 364 px on 32 GPUs.
model_name_or_path: openai/clip-vit-large-patch14-336
dataset: AnyModal/flickr30k
text_column: original_alt_text  # the five original captions
skip_bad_rows: true  # any caption longer than the model's positions; --max_length 77 cuts those instead
eval_dataset_split: validation
grad_cache: true
per_device_train_batch_size: 64
gradient_accumulation_steps: 16  # with the line above, the published 1,024 rows a step
gradient_checkpointing: true
mixed_precision: auto
dataloader_num_workers: 4
