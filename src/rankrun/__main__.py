"""Lets `python -m rankrun` stand for the command."""

from rankrun._cli.main import main

main()
