# Data parallel on one machine: each GPU holds the whole model. Set the number of GPUs here or with --num_processes.
#   accelerate launch --config_file configs/accelerate/multi_gpu.yaml train_lisa.py …
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: bf16
