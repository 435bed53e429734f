"""Carries out torchrun's own flags, so that the driver need know nothing of them."""
