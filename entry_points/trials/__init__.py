"""A job that is repeated with other seeds."""
