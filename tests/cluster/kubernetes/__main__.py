"""Fetches the programs ahead of their first use."""

from cluster.kubernetes.programs import install

install()
