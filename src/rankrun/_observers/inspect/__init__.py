"""Lets `rankrun ps`, `stacks` and `stop` reach a running job."""
