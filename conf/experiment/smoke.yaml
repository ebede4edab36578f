# @package _global_
# A whole run in seconds.
defaults:
  - override /model: tiny

sample_chars: 60
data:
  max_val_chars: 1024
trainer:
  max_steps: 60
  val_check_interval: 25
callbacks:
  snapshot:
    every_n_steps: 25
