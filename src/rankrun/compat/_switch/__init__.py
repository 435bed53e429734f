"""Runs a program that starts its ranks with torch, with the adapters in torch's place."""
