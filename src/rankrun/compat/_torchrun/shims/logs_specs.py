"""Reads the arguments of torch's DefaultLogsSpecs, which keeps them in private attributes.

Its one public way to tell them, `reify`, makes the folders and files that rankrun is to make.
"""

from typing import Any

APPLIES_TO = "torch 2.6 to 2.16"


def settings_of(specs: Any) -> dict[str, Any]:
    """Gives them by the keys of torchrun's flags."""
    return {
        "log_dir": specs.root_log_dir,
        "redirects": specs._redirects,
        "tee": specs._tee,
        "local_ranks_filter": specs._local_ranks_filter,
    }
