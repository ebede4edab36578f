csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${hydra:runtime.output_dir}
  name: logs
