"""Holds the sitecustomize that is copied into each snapshot."""
