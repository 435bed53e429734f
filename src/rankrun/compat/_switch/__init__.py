"""Runs a program that starts its ranks with torch or fairseq, with the adapters in their place."""
