# @package _global_
# Four replicas, two kills, and no step with fewer than three replicas.
defaults:
  - override /faults: kill

trainer:
  devices: 4
  max_steps: 100
strategy:
  min_replicas: 3
