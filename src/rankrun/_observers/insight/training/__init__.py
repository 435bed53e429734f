"""Checks that the ranks train one model, on data of their own, with finite numbers."""
