"""Appending to many growing files, on a disk that may fail."""

import psutil

from rankrun._base.files import Appender


def test_many_files_get_all_their_data_through_few_descriptors(tmp_path):
    paths, warnings = [tmp_path / str(number) for number in range(300)], []
    appender, before = Appender(warnings.append), psutil.Process().num_fds()
    for turn in (b"first ", b"second "):
        for path in paths:
            appender.append(str(path), turn + path.name.encode())
    opened = psutil.Process().num_fds() - before
    appender.close()
    assert opened <= 64 and not warnings
    assert [path.read_text() for path in paths] == [f"first {n}second {n}" for n in range(300)]


def test_only_the_first_error_is_told_and_other_files_go_on(tmp_path):
    warnings = []
    appender = Appender(warnings.append)
    for name in ("missing/a", "missing/b", "good"):
        appender.append(str(tmp_path / name), b"text")
    appender.close()
    assert [error.filename for error in warnings] == [str(tmp_path / "missing/a")]
    assert (tmp_path / "good").read_text() == "text"
