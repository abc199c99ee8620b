"""Finding, loading and adapting the model that training starts from."""
