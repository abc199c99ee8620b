"""The only readers of users' data files. They import no torch, so that the user's machine can check files too."""


class DataError(ValueError):
    """A data file cannot be used. The message names the file, the cause and the fix."""
