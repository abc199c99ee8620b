"""The built-in trainer. This file imports nothing, so that `requirements` can be read where there is no torch."""
