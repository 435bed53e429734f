"""Which errors the running test is expected to raise."""

from collections.abc import Callable

# Those that pytest's xfail marks name, while a test with such a mark runs.
marks: list[Callable[[BaseException], bool]] = []


def is_expected(case: object, error: BaseException) -> bool:
    by_unittest = getattr(getattr(case, "_outcome", None), "expecting_failure", False)
    return by_unittest or any(expects(error) for expects in marks)
