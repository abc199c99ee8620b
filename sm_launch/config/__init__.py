"""From flags, job files and presets to one JobSpec."""
