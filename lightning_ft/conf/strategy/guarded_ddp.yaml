# Lightning's DDP with a guarded start. It does not survive faults. Add DDPStrategy's arguments as `+strategy.NAME`.
_target_: lightning_ft.GuardedDDPStrategy
pre_barrier: true
pre_barrier_timeout: 300
fast_rendezvous: true
init_sync: auto
start_method: spawn  # popen, the default, breaks Hydra's sweeps; under torchrun or SLURM, set it back
