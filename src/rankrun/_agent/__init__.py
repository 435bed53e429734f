"""One a node: starts, watches and ends its ranks. Never imports torch, and never unpickles."""
