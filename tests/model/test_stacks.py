"""Whose code a file holds."""

import json

import pytest

from rankrun._model import stacks


@pytest.mark.parametrize(
    "file",
    [
        "/env/lib/python3.11/site-packages/torch/x.py",
        "/usr/lib/python3/dist-packages/yaml.py",
        "site-packages/six.py",
        "/usr/lib64/python3.12/json/decoder.py",
        "/opt/lib/python3.13t/queue.py",
        "/opt/lib/python311.zip/queue.py",
        "<frozen importlib._bootstrap>",
        json.__file__,
        stacks.__file__,
    ],
)
def test_libraries(file):
    assert stacks.is_library(file)


@pytest.mark.parametrize(
    "file",
    [
        "/home/me/my-packages/model.py",
        "/home/me/my-site-packages/model.py",
        "/home/me/site-packages-old/model.py",
        "/home/me/my-packages/rankrun/_mine.py",
        "/home/me/lib/python3-tools/train.py",
        "/home/me/lib/python3/train.py",
        "/home/me/lib/python3_port.py",
        "<string>",
    ],
)
def test_the_programs_own_files(file):
    assert not stacks.is_library(file) and not stacks.is_ours(file)


def test_the_innermost_install_counts():
    file = "/a/site-packages/tool/env/dist-packages/rankrun/_rank/main.py"
    assert stacks.installed_part(file) == "rankrun/_rank/main.py" and stacks.is_ours(file)
