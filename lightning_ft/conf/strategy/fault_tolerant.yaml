# Every argument is listed with its default, so that `strategy.NAME=VALUE` needs no `+`. Durations are seconds.
_target_: lightning_ft.FaultTolerantStrategy
min_replicas: 1
init_sync: auto
batch_policy: auto
reduction: auto
max_respawns: 10
heartbeat_timeout: 5
stall_timeout: 1800
quorum_timeout: 600
pre_barrier: true
pre_barrier_timeout: 300
fast_rendezvous: true
start_method: auto
