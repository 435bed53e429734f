"""Reaching a running job from outside: listing, inspecting, stopping and debugging it."""
