"""The checks of a job. Each module's ``findings`` takes a ``Draft``, and ``review`` runs them all."""
