"""Lets `rankrun ps`, `top`, `stacks` and `stop` reach a running job."""
