"""What runs inside a Python rank: before its program, beside it and after it."""
