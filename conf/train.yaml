# The configuration of examples/mingpt/train.py. strategy/fault_tolerant, callbacks/snapshot and the faults group
# come from lightning_ft/conf.
defaults:
  - _self_
  - model: small
  - data: text
  - trainer: cpu
  - strategy: fault_tolerant
  - callbacks: default
  - logger: csv
  - faults: none
  - experiment: null
  # Hydra's handlers would put a time stamp before every line, or print it twice.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run_dir: null  # holds everything; by default a folder under runs/ that is named after the overrides
seed: 0
sample_chars: 300

callbacks:
  snapshot:
    dirpath: ${hydra:runtime.output_dir}/snapshots

hydra:
  searchpath: [pkg://lightning_ft.conf]
  # The two resolvers are in examples/mingpt/folders.py.
  run:
    dir: ${run_folder:${run_dir},runs/${folder_name:${hydra.job.override_dirname}}}
  sweep:
    dir: ${run_folder:${run_dir},runs}
    subdir: ${folder_name:${hydra.job.override_dirname}}
  output_subdir: hydra/${now:%Y-%m-%d_%H-%M-%S}  # one for each start, so that a resume keeps the first one's record
  job:
    chdir: false
    config:
      override_dirname:
        # A restart may meet on another address.
        exclude_keys: [run_dir, strategy.coordinator, strategy.interface]
  callbacks:
    check_run_dir:
      _target_: examples.mingpt.folders.CheckRunDir
