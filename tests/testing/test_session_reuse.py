"""reuse="session", with the marker and with the decorator."""

import sys

import pytest

NOTE = """
def note(*words):
    if os.environ.get("RANK", "0") == "0":
        with open("seen", "a") as file:
            print(*words, file=file)
"""
CONFTEST = f"""{NOTE}
def noting(scope):
    @pytest.fixture(scope=scope, name=f"of_{{scope}}")
    def fixture():
        note(f"+{{scope}}")
        yield os.getpid()
        note(f"-{{scope}}")
    return fixture

for_session, for_module, for_class = map(noting, ["session", "module", "class"])
"""
MODULE = f"""{NOTE}
shared = pytest.mark.ranks(2, backend=None, reuse="session")
"""
# A module that starts a thread cannot be collected in a template.
UNSHARED = "import threading\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()\n"


def marked(name, fixtures="of_session, of_module", body="assert of_session == os.getpid()"):
    return f"@shared\ndef test_{name}({fixtures}):\n    note({name!r})\n    {body}\n"


@pytest.mark.parametrize("unshared", ["", "d", "acd"])
def test_fixtures_end_when_pytest_would_end_them(suite, unshared):
    in_class = """
class TestIt:
    @shared
    def test_c(self, of_session, of_module, of_class):
        note("c")

    def test_plain(self):
        note("plain")

@pytest.mark.ranks(2, backend=None)
def test_fresh():
    note("fresh")
"""
    suite.write(CONFTEST, "conftest.py")
    suite.write(f"{NOTE}\n@pytest.fixture\ndef near():\n    return 1", "test_d/conftest.py")
    for name, file, source in [
        ("a", "test_a.py", marked("a") + marked("a2")),
        ("b", "test_b.py", "def test_b():\n    note('b')"),
        ("c", "test_c.py", in_class),
        ("d", "test_d/test_d.py", marked("d", "of_session, of_module, near")),
        ("e", "test_d/test_e.py", marked("e", "of_session, near") + "def test_last():\n    note('last')"),
    ]:
        suite.write(MODULE + UNSHARED * (name in unshared) + source, file)
    run = suite.run("test_a.py", "test_b.py", "test_c.py", "test_d")
    assert list(run.outcomes.values()) == ["passed"] * 9, run.stdout
    assert " ".join(suite.lines("seen")) == (
        "+session +module a a2 -module b +module +class c plain -class fresh -module "
        "+module d -module e last -session"
    )


@pytest.mark.skipif(pytest.version_tuple < (8,), reason="it makes new nodes for packages as it collects")
@pytest.mark.parametrize("head", ["", UNSHARED], ids=["template", "by themselves"])
def test_a_packages_fixture_lasts_for_its_modules(suite, head):
    suite.write(CONFTEST, "conftest.py").write("", "pkg/__init__.py").write("", "qkg/__init__.py")
    suite.write(f"{CONFTEST}\ndel for_session\nfor_package = noting('package')", "pkg/conftest.py")
    for name in "ab":
        suite.write(MODULE + head + marked(name, "of_session, of_package"), f"pkg/test_{name}.py")
    suite.write(MODULE + head + marked("c", "of_session"), "qkg/test_c.py")
    assert suite.run().result.ret == 0
    assert " ".join(suite.lines("seen")) == "+session +package a b -package c -session"


def test_a_failure_brings_new_ranks(suite):
    suite.write(CONFTEST, "conftest.py")
    suite.write(MODULE + marked("a", "of_session, rank", "assert rank == 0"), "test_a.py")
    for name in "bc":
        suite.write(MODULE + marked(name, "of_session"), f"test_{name}.py")
    assert list(suite.run().outcomes.values()) == ["failed", "passed", "passed"]
    assert " ".join(suite.lines("seen")) == "+session a -session +session b c -session"


def test_a_later_import_is_not_on_the_tests_clock(suite):
    module = MODULE.replace("reuse=", "timeout=2, reuse=") + UNSHARED
    suite.write(CONFTEST, "conftest.py").write(module + marked("a", "of_session"), "test_a.py")
    slow = "time.sleep(3 * ('RANK' in os.environ))\n"
    suite.write(module + slow + marked("b", "of_session") + marked("c", "", "time.sleep(600)"), "test_b.py")
    assert suite.run().outcomes == {"test_a": "passed", "test_b": "passed", "test_c": "failed"}
    assert suite.lines("seen").count("+session") == 1


@pytest.mark.slow
def test_each_worker_of_xdist_has_its_own_ranks(suite):
    pytest.importorskip("xdist")
    suite.write(CONFTEST, "conftest.py")
    for name in "abcdef":
        suite.write(MODULE + UNSHARED * (name > "c") + marked(name), f"test_{name}.py")
    assert list(suite.run("-p", "xdist", "-n", "2").outcomes.values()) == ["passed"] * 6
    seen = suite.lines("seen")
    assert [seen.count(word) for word in ("+session", "-session", "+module", "-module")] == [2, 2, 6, 6]


@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_the_decorator_keeps_ranks_across_classes_and_modules(suite, runner):
    case = """
class Test{name}(unittest.TestCase):
    @rankrun.testing.ranks(2, backend=None, reuse={reuse!r})
    def test_it(self):
        import atexit
        note(os.getpid())
        atexit.register(note, "exit of {name}")
        self.assertNotEqual("{name}", "D")
"""
    for file, names in [("test_a.py", "AB"), ("test_b.py", "CDE")]:
        cases = (case.format(name=name, reuse=name == "B" or "session") for name in names)
        suite.write(NOTE + "".join(cases), file)
    result = suite.pytester.run(sys.executable, "-m", runner, timeout=150)
    assert result.ret == 1 and "Exception ignored" not in result.stderr.str()
    seen = suite.lines("seen")
    a, b, c, d, e = filter(str.isdigit, seen)
    assert a == c == d and len({a, b, e}) == 3 and seen[-1] == "exit of E"
