"""What the trainer raises for a mistake that the user can mend."""


class UsageError(ValueError):
    """The job cannot run as asked. The message is one line that names the cause and the fix."""
