"""The pytest plugin, which runs tests marked with ranks on ranks."""
