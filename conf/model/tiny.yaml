# For trying things out: a step takes milliseconds.
defaults:
  - small
  - _self_

block_size: 16
n_layer: 1
n_head: 2
n_embd: 32
learning_rate: 5e-3
warmup_steps: 10
