# @package _global_
# Two replicas, each of two workers that share the model by FSDP2.
defaults:
  - fault_tolerant_model_parallel@strategy
  - _self_

strategy:
  data_parallel_size: 2
  tensor_parallel_size: 1
model:
  _target_: examples.mingpt.sharded.ShardedGPT
trainer:
  devices: 4  # workers on each machine
