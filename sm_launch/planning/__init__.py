"""From a JobSpec to a Plan: survey reads what is needed, and resolve decides."""
