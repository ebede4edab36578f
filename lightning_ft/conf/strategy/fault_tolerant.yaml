# The defaults, listed so that `strategy.NAME=VALUE` needs no `+`. Durations are seconds.
# stop_signal, whose number depends on the system, and the arguments shared with DDPStrategy need the `+`.
_target_: lightning_ft.FaultTolerantStrategy
min_replicas: 1
initial_replicas: null  # all
init_sync: auto
batch_policy: auto
reduction: auto
max_respawns: 10
on_lost_device: stay  # or leave
heartbeat_timeout: 5
step_timeout: auto  # learnt from the steps
stall_timeout: 1800
quorum_timeout: 600
replacement_timeout: 60
verify_every: null  # off
device_check: null  # or {_target_: my.check, _partial_: true}
pre_barrier: true
pre_barrier_timeout: 300
fast_rendezvous: true
coordinator: null  # embedded; or tcp://host:port/run, or etcd://h1:2379,h2:2379/run
interface: null  # GLOO_SOCKET_IFNAME, or the route to the coordinator
start_method: auto  # or fork, script, spawn
