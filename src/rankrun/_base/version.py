"""Names the versions of rankrun and Python, which a driver and its agents compare."""

import sys

__version__ = "0.1.0"
PYTHON = "{}.{}".format(*sys.version_info)
