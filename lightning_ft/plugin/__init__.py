"""Lightning's loops, made to survive faults. The only code that touches Lightning's private API."""
