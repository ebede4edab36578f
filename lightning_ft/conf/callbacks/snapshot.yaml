snapshot:
  _target_: lightning_ft.Snapshot
  # No default is safe: a restart never finds Hydra's timestamped folder, and in a fixed one each job of a sweep
  # would resume the job before it.
  dirpath: ???
  every_n_steps: null
  train_time_interval: null  # seconds; every 10 minutes when both are null
  keep: 3
