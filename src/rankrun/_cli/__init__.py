"""The rankrun command."""
