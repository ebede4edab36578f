defaults:
  - snapshot
  - _self_

snapshot:
  every_n_steps: 50

progress:
  _target_: examples.mingpt.progress.Progress
  every_n_steps: 20  # how many batches lie between the bar's lines in a file; a terminal shows each
