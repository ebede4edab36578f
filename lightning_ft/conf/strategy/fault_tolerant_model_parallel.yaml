# Replicas of several workers, for a model whose configure_model shards it. It has all of fault_tolerant's fields too.
defaults:
  - fault_tolerant
  - _self_

_target_: lightning_ft.FaultTolerantModelParallelStrategy
# The sizes of one replica. The world holds as many replicas as fit.
data_parallel_size: auto  # the number of machines
tensor_parallel_size: auto  # the number of devices on a machine
save_distributed_checkpoint: true
