"""Each use of cloudpickle's private parts, kept apart since a new release may break it."""
