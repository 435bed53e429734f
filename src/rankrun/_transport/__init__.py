"""The ways to reach a node. Each starts and cancels agents, and nothing more."""
