defaults:
  - snapshot
  - _self_

snapshot:
  every_n_steps: 50

progress:
  _target_: examples.mingpt.progress.Progress
  every_n_steps: 20  # how often a line stays; a terminal also shows the steps between
