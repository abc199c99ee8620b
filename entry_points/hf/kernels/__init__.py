"""The field's kernels for a GPU. None is used before it has agreed, on that GPU, with the code that it replaces."""
