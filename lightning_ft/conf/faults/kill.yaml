# @package callbacks
# Two SIGKILLs, for two replicas or more. The gap gives the first replacement time to heal.
fault_injector:
  _target_: lightning_ft.FaultInjector
  _convert_: all
  faults:
    - {replica: 0, step: 5, kind: kill}  # the leader
    - {replica: 1, step: 35, kind: kill}
