"""The ways in which a launcher starts: to supervise a host, as a worker of AWS's runner, or on a Slurm node."""
