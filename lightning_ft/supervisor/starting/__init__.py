"""The ways to start a replica: a fork, the script run again, or an interpreter that is sent the job."""
