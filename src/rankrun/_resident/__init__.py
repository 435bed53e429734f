"""The agent that --keep-warm leaves behind, with its template, for the next command."""
