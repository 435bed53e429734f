import pytest

# A stand-in for another NFS client: no lock is shared, and its processes cannot be looked at.
ELSEWHERE = """
    import fcntl, os
    fcntl.flock = lambda *_: None
    real = os.uname()
    os.uname = lambda: os.uname_result((real[0], "elsewhere", *real[2:]))
"""


@pytest.fixture
def elsewhere(cli):
    cli.write(ELSEWHERE, "site/sitecustomize.py")
    return {"PYTHONPATH": str(cli.folder / "site")}
