defaults:
  - cpu

accelerator: cuda
devices: -1  # a replica on each GPU
deterministic: true  # without it, no two runs have the same bits
