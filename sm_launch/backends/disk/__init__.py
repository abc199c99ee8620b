"""What a rehearsal and a Slurm job share: their data, log and results are on this disk."""
