# Shards weights, masters, optimizer state and EMA over the GPUs. Set their number here or with --num_processes.
#   accelerate launch --config_file configs/accelerate/fsdp2.yaml train_lisa.py …
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: bf16
# The scripts shard block by block, so there is no wrapping policy. They refuse fsdp_offload_params.
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true  # false saves an all-gather a block, and holds all weights until backward
  fsdp_activation_checkpointing: false
