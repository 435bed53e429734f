import sys

__version__ = "0.1.0"
PYTHON = "{}.{}".format(*sys.version_info)
