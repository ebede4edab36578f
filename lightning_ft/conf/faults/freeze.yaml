# @package callbacks
# The leader stops without dying. The others go on after strategy.heartbeat_timeout.
fault_injector:
  _target_: lightning_ft.FaultInjector
  _convert_: all
  faults:
    - {replica: 0, step: 10, kind: freeze}
