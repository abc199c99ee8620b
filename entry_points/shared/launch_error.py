"""The one exception that the launchers raise on purpose."""


class LaunchError(Exception):
    """The job cannot go on. The text names the cause and the fix, and becomes the job's failure reason."""
