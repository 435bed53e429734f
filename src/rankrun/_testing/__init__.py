"""Runs one test on ranks and merges their results, for the pytest plugin and the unittest decorator."""
