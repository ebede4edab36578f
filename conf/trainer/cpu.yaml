_target_: lightning.pytorch.Trainer
default_root_dir: ${hydra:runtime.output_dir}
accelerator: cpu
num_nodes: 1
devices: 3  # replicas on each machine
max_steps: 200
accumulate_grad_batches: 1
gradient_clip_val: 1.0
val_check_interval: 100
check_val_every_n_epoch: null  # count the interval across epochs, which a short text makes shorter than it
num_sanity_val_steps: 0
log_every_n_steps: 10
# The callbacks group has its own.
enable_checkpointing: false
enable_progress_bar: false
enable_model_summary: false
