snapshot:
  _target_: lightning_ft.Snapshot
  dirpath: snapshots  # not under Hydra's timestamped folder, where a restart would never find them
  every_n_steps: null
  train_time_interval: null  # seconds; every 10 minutes when both are null
  keep: 3
