# @package callbacks
# No rehearsed faults.
{}
