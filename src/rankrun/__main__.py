"""Lets `python -m rankrun` stand for the command, or `python FOLDER/rankrun` where it is not installed."""

if not __package__:
    import os
    import sys

    sys.path[0] = os.path.dirname(sys.path[0])
    __import__("rankrun")
    del sys.path[0]

from rankrun._cli.main import main

main()
