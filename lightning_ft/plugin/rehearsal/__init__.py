"""Inside a program that is rehearsed: keeps it off the user's files, records its steps, and kills replicas."""
