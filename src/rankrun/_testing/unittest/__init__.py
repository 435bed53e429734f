"""The `rankrun.testing.ranks` decorator, which runs unittest methods on ranks."""
