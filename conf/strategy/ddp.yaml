# Lightning's own DDP, for comparison.
_target_: lightning.pytorch.strategies.DDPStrategy
start_method: spawn  # the default runs the whole command again in each process, which breaks sweeps
