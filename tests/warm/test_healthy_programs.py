"""Unusual programs that work cold must not fail of the checks and guesses of a warm start."""

import pytest
from support.warm_and_cold import EFFECT, HEAVY, project

__all__ = ["project"]

FLAGS = """
    class Flags:
        def __init__(self): self.names = set()
        def define(self, name):
            assert name not in self.names, 'defined twice'
            self.names.add(name)
    FLAGS = Flags()
"""


@pytest.mark.slow
def test_an_import_that_cannot_be_done_twice_is_never_guessed(project):
    project.library("flags", FLAGS)
    project.library("dependency", "import flags; flags.FLAGS.define('verbose')")
    project.library("tracker", "import dependency", seconds=HEAVY)
    project.program(
        "import flags", EFFECT, "__import__('tracker' if os.environ['RANK'] == '0' else 'dependency')"
    )
    *_, last = project.compare(runs=3)
    assert "second time" in last.start["why"]


def test_a_lazy_object_is_not_woken(project):
    lazy = """
        class Lazy:
            def __getattr__(self, name): raise RuntimeError('not configured')
            __class__ = property(lambda self: self.wake)
        settings = Lazy()
    """
    project.library("conf", lazy)
    project.library("lib")
    project.program("from conf import settings", "import lib")
    assert project.compare(runs=1)[0].shared == {"conf", "lib"}


def test_a_function_that_a_library_took_at_import_is_as_good_as_the_real_one(project):
    project.library("lib", "OPEN, STAT = open, os.stat")
    project.program(
        "import lib, pickle",
        "print(pickle.loads(pickle.dumps(lib.OPEN)) is open, lib.OPEN == open, lib.STAT in os.supports_fd)",
    )
    assert project.compare(n=1, runs=1)[0].printed == ["True True True"]


@pytest.mark.slow
def test_an_expected_import_error_after_a_wrong_guess_is_the_programs_to_catch(project):
    project.library("lib", "if 'NO_LIB' in os.environ: raise ImportError", seconds=HEAVY)
    project.program(
        EFFECT,
        "os.environ.update(dict.fromkeys(sys.argv[1:], '1'))",
        "try: import lib\nexcept ImportError: print('without')",
    )
    project.run()
    assert project.compare("NO_LIB", n=1)[0].printed == ["without"]


@pytest.mark.slow
def test_a_dependency_that_is_asked_for_first_does_not_commit_a_rank_to_a_guess(project):
    project.library("small")
    project.library("big/__init__", "def work(): from big import part; return part.FOLDER")
    project.library("big/part", "import small; FOLDER = os.getcwd()", seconds=HEAVY)
    project.program("import big", EFFECT, "if sys.argv[1:]: import small; os.chdir('/')", "print(big.work())")
    project.run()
    assert project.compare("elsewhere", n=1)[0].printed == ["/"]


def test_argv_may_be_a_tuple_and_a_thread_may_change_variables_meanwhile(project):
    for number in range(20):
        project.library(f"lib{number}")
    project.program(
        EFFECT,
        """
        import threading
        def churn():
            while True:
                os.environ['PASSING'] = '1'
                del os.environ['PASSING']
        sys.argv = ('program',)
        sys.setswitchinterval(1e-5)
        threading.Thread(target=churn, daemon=True).start()
        for number in range(20): __import__(f'lib{number}')
        """,
    )
    project.compare(n=1, runs=1)
