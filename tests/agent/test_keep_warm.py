"""--keep-warm. A module that counts its imports stands in for a heavy library."""

import json
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys

import psutil
import pytest
from support.running import RANKRUN
from support.waiting import alive, until

from rankrun._base import install

HEAVY = """
import os
with open(os.path.join(os.path.dirname(__file__), "..", "imports"), "a") as file:
    file.write("x")
VERSION, MODE = {version}, os.environ.get("HEAVY_MODE")
try:
    import optional
except ImportError:
    optional = None
"""


class Shell:
    def __init__(self, cli):
        self.cli = cli
        self.env = {"XDG_STATE_HOME": str(cli.folder / "state"), "PYTHONPATH": str(cli.folder / "lib")}
        cli.write(HEAVY.format(version=1), "lib/heavy.py")

    def start(self, code, *words, env=None, seconds=120, **options):
        words = ("--keep-warm", seconds, "--preload", "heavy", *words, "-c", f"import heavy, os, sys\n{code}")
        return self.cli.start(*words, env=self.env | (env or {}), **options)

    def run(self, *args, **options):
        return self.start(*args, **options).wait().ok().stdout.strip()

    @property
    def imports(self):
        return len((self.cli.folder / "imports").read_text())

    def kept(self):
        listed = json.loads(self.cli.run("ps", "--json", env=self.env).ok().stdout)
        return [entry for entry in listed if entry["kind"] == "template"]


@pytest.fixture
def shell(cli):
    shell = Shell(cli)
    yield shell
    for entry in shell.kept():
        cli.run("stop", entry["id"], env=shell.env).ok()


def test_the_next_command_imports_nothing_and_stop_ends_the_template(shell, cli):
    assert [shell.run(f"print({n})") for n in range(3)] == ["0", "1", "2"]
    assert shell.imports == 1
    [entry] = shell.kept()
    kept = psutil.Process(entry["pid"])
    family = [kept.parent(), kept, *kept.children()]
    cli.run("stop", env=shell.env).ok()
    until(lambda: not any(map(alive, family)), "the kept processes to end", 5)


def test_it_ends_by_itself_when_idle(shell):
    agent = int(shell.run("print(os.getppid())", seconds=0.5))
    until(lambda: not alive(agent), "the kept agent to end", 30)
    assert shell.kept() == []


def test_the_users_own_files_are_read_afresh(shell, cli):
    for value in (1, 22):
        cli.write(f"VALUE = {value}", "mine.py")
        assert shell.run("import mine; print(mine.VALUE)") == str(value)
    assert shell.imports == 1


def test_what_only_an_earlier_command_preloaded_is_gone(shell, cli):
    cli.write("import builtins\nbuiltins.patched = True", "mine.py")
    assert shell.run("print(patched)", "--preload", "heavy,mine") == "True"
    assert shell.run("print('mine' in sys.modules)") == "False"


def test_a_python_that_is_given_by_name_is_looked_up_for_each_command(shell, cli):
    for name in "ab":
        script = f'#!/bin/sh\nWHICH={name} exec {sys.executable} "$@"'
        (cli.folder / cli.write(script, f"{name}/py")).chmod(0o755)
    paths = [f"--env=PATH={cli.folder / name}:/usr/bin:/bin" for name in "aab"]
    shell.env["PATH"] = f"{cli.folder / 'a'}:{os.environ['PATH']}"  # so that one agent serves all
    assert [shell.run("print(os.environ['WHICH'])", "--python=py", path) for path in paths] == [*"aab"]
    assert shell.imports == 2


def test_a_changed_library_makes_a_new_template(shell, cli):
    assert shell.run("print(heavy.VERSION)") == "1"
    cli.write(HEAVY.format(version=22), "lib/heavy.py")
    assert shell.run("print(heavy.VERSION)") == "22"


@pytest.mark.parametrize("path", ["lib/optional.py", "optional.py"])
def test_so_does_a_module_that_the_library_had_looked_for(shell, cli, path):
    assert shell.run("print(heavy.optional is None)") == "True"
    cli.write("", path)
    assert shell.run("print(heavy.optional is None)") == "False"


def test_so_does_a_newly_installed_package(shell, cli):
    shell.run("pass")
    cli.write("Name: other", "lib/other-1.0.dist-info/METADATA")
    shell.run("pass")
    assert shell.imports == 2


def test_so_does_a_variable_that_was_read_at_import(shell):
    assert [shell.run("print(heavy.MODE)", env={"HEAVY_MODE": mode}) for mode in ("a", "b", None)] == [
        "a",
        "b",
        "None",
    ]


@pytest.mark.slow
@pytest.mark.torch
def test_with_torch_other_variables_change_without_a_new_template(shell, cli):
    def run(**env):
        code = "import torch, os; print(id(torch), torch.get_num_threads(), os.environ.get('RATE'))"
        words = ("--keep-warm", 120, "-c", code)
        return cli.run(*words, env=shell.env | {"OMP_NUM_THREADS": "1"} | env).ok().stdout.split()

    first, second, third = run(RATE="1"), run(RATE="2"), run()
    assert [first[1:], second[1:], third[1:]] == [["1", "1"], ["1", "2"], ["1", "None"]]
    assert first[0] == second[0] == third[0]
    assert run(OMP_NUM_THREADS="2")[1] == "2"


def test_each_run_has_its_own_folder_input_and_ranks(shell, cli):
    shell.run("pass", "-n", 2)
    (cli.folder / "other").mkdir()
    (cli.folder / "text").write_text("hello")
    with open(cli.folder / "text") as text:
        code = "print(os.path.basename(os.getcwd()), sys.stdin.read(), os.environ['WORLD_SIZE'], sep='/')"
        printed = shell.run(code, "-n", 3, cwd=cli.folder / "other", stdin=text)
    assert sorted(printed.splitlines()) == ["other//3", "other//3", "other/hello/3"]
    assert shell.imports == 2  # an import may have depended on its folder
    assert shell.run("print(1)", "-n", 2, cwd=cli.folder / "other").split() == ["1", "1"]
    assert shell.imports == 2


def test_each_run_has_its_own_limits_and_umask(shell):
    def restrict():
        resource.setrlimit(resource.RLIMIT_NOFILE, (333, 333))
        os.umask(0o027)

    code = "import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.umask(0))"
    usual = shell.run(code)
    assert shell.run(code, preexec_fn=restrict) == "333 23" != usual == shell.run(code)


def test_a_pipe_sees_its_end_although_the_template_stays(shell, cli):
    words = [*RANKRUN, "--keep-warm", "120", "--preload", "heavy", "-c", "print(1)"]
    done = subprocess.run(
        words, env=os.environ | shell.env, cwd=cli.folder, input=b"", capture_output=True, timeout=60
    )
    assert (done.stdout, len(shell.kept())) == (b"1\n", 1)


def test_two_commands_at_once_work_and_leave_one_template(shell, cli):
    shell.run("pass")
    waiting = shell.start(
        "import time\nprint('up')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    ).wait_for("up")
    assert shell.run("print('beside')") == "beside"
    (cli.folder / "go").touch()
    waiting.wait().ok()
    assert len(shell.kept()) == 1


@pytest.mark.parametrize("victim", ["template", "agent", "guardian"])
def test_a_dead_template_means_a_normal_start(shell, victim):
    shell.run("pass")
    agent = psutil.Process(shell.kept()[0]["pid"])
    {"template": agent.children()[0], "agent": agent, "guardian": agent.parent()}[victim].kill()
    assert shell.run("print('again')") == "again"
    assert shell.imports == 2


@pytest.mark.parametrize(("number", "stays"), [(signal.SIGINT, 1), (signal.SIGKILL, 0)])
def test_signals_reach_the_run_that_they_are_meant_for(shell, number, stays):
    shell.run("pass")
    job = shell.start("import time; print(os.getpid()); time.sleep(600)").wait_for("\n")
    job.signal(number)
    job.wait()
    until(lambda: not alive(int(job.stdout)), "the rank to end", 2)
    assert len(shell.kept()) == stays


def test_a_changed_rankrun_ends_the_kept_agent(shell, cli):
    copy = cli.folder / "copy"
    shutil.copytree(install.PACKAGE, copy / "rankrun")
    own = {
        "env": {"PYTHONPATH": f"{copy}:{shell.env['PYTHONPATH']}"},
        "command": [sys.executable, "-m", "rankrun"],
    }
    show = "import rankrun._rank.link as link; print(getattr(link, 'EDITED', False))"
    assert shell.run(show, **own) == "False"
    [old] = shell.kept()
    assert shell.run(show, **own) == "False" and [it["pid"] for it in shell.kept()] == [old["pid"]]
    stale = psutil.Process(old["pid"])
    family = [stale, *stale.children()]
    with open(copy / "rankrun/_rank/link.py", "a") as file:
        file.write("EDITED = True\n")
    assert shell.run(show, **own) == "True"
    until(lambda: not any(map(alive, family)), "the stale processes to end", 30)
    assert len(shell.kept()) == 1


def test_each_command_has_its_own_hash_seed(shell, cli):
    show = "print(os.environ['PYTHONHASHSEED'], hash('loss'), sys.flags.hash_randomization)"

    def seed_of(given, *words):
        [line] = set(shell.run(show, "-n", 2, *words, env={"PYTHONHASHSEED": given}).splitlines())
        seed = line.split()[0]
        assert cli.python("-c", f"import os, sys; {show}", env={"PYTHONHASHSEED": seed}).lines == [line]
        return seed

    assert [seed_of(seed) for seed in ("7", "8", "0")] == ["7", "8", "0"]
    drawn = seed_of(None)
    assert drawn not in ("7", "8", "0")
    assert seed_of(None, "--env=PYTHONHASHSEED=9") == "9"
    assert seed_of("7", "--clean-env", f"--env=PYTHONPATH={shell.env['PYTHONPATH']}") == "7"
    assert seed_of("random") == seed_of("7", "--env=PYTHONHASHSEED=random") == drawn


def test_only_its_owner_can_reach_it(shell, cli):
    shell.run("pass")
    [socket_file] = (cli.folder / "state").glob("**/warm-*.sock")
    assert (
        stat.S_IMODE(socket_file.stat().st_mode) == 0o600
        and stat.S_IMODE(socket_file.parent.stat().st_mode) == 0o700
    )


def test_a_launcher_can_keep_it_too(shell, cli):
    code = "import rankrun\n"
    code += "print(rankrun.Launcher(2, backend=None, keep_warm=120, preload='heavy').run(abs, -1))"
    assert [cli.python("-c", code, env=shell.env).ok().stdout for _ in range(2)] == ["[1, 1]\n"] * 2
    assert shell.imports == 1


def test_pytest_keeps_the_libraries_but_reads_tests_afresh(shell, cli):
    for value in (1, 22):
        source = f"""
            import os, pytest
            @pytest.mark.ranks(2, backend=None)
            def test_it(rank):
                open(f"seen{{rank}}", "w").write(f"{value} {{os.getppid()}}")
        """
        cli.write(source, "test_it.py")
        cli.run("-m", "pytest", "--ranks-keep-warm", 120, command=[sys.executable], env=shell.env).ok()
        assert (cli.folder / "seen1").read_text() == f"{value} {shell.kept()[0]['pid']}"
