"""What the faults of --inject need of torch's private parts. docs/patches.md lists each."""
