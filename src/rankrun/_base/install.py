"""Locates this copy of rankrun, so that the processes that it starts load the same one."""

import os

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
HOME = os.path.dirname(PACKAGE)  # the entry of sys.path that has it
BOOT_FILE = os.path.join(PACKAGE, "_boot.py")
