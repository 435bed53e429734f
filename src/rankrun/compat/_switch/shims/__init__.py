"""The patch of torch that puts the adapters in place."""
