"""Running functions and scripts from Python."""
