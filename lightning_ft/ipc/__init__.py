"""What a supervisor and its replicas say to each other."""
