"""What the machine and the launcher around a process say about it. Reads, and starts nothing."""
