"""Where a job runs. Each backend ships the same bundle and starts the same launchers."""
