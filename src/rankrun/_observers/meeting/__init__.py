"""Finds ranks that disagree on how to meet in init_process_group: the address, the size or their numbers."""
