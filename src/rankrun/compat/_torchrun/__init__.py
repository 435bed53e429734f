"""The parts of the torchrun adapter.

A command line, an argparse namespace and a LaunchConfig each become *settings*: values by the keys of the
command's flags, and mostly still text. `settings.py` makes a command of those, which `command_line.py` or
`functions.py` runs.
"""
