"""Corrects the kernel's id of the main thread after a fork, with the private `Thread._set_native_id`.

Python leaves `threading.main_thread().native_id` as it was in the template.
"""

import sys

APPLIES_TO = "CPython 3.10 to 3.15"


def renew() -> None:
    if threading := sys.modules.get("threading"):
        threading.main_thread()._set_native_id()
