"""`python -m rankrun.compat PROGRAM`, which switches a program to the adapters with no edit."""

import sys

from rankrun.compat._switch.command import main

if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
