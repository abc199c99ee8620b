"""From a channel's examples to the batches of each worker."""
