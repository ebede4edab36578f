csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: logs
  flush_logs_every_n_steps: 10  # a leader that is killed takes its unwritten rows with it
