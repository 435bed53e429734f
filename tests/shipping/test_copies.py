"""Jobs in a copy of their project, which --ship always gives them on this machine too."""

import re
import sysconfig
import venv

import pytest
from support.projects import contents, make, sparse
from support.running import Runner
from support.waiting import until

from rankrun._base.install import HOME

ALWAYS = ("--ship", "always")


@pytest.fixture
def project(tmp_path):
    with Runner(
        make(tmp_path / "my 'pröj'", {".gitignore": "out/\ndata/\n", "data/x": "x"}, tracked=[])
    ) as runner:
        yield runner


def test_a_job_runs_in_the_copy_and_finds_its_checkpoint_again(project):
    root = project.folder
    make(root, {"lib/__init__.py": "STEP = 1", ".env": "TOKEN=1", "run.sh": "#!/bin/sh"})
    (root / "run.sh").chmod(0o755)
    project.write(f"""
        import os, sys, lib
        assert os.getcwd() != {str(root)!r} and not os.path.exists(".env") and os.access("run.sh", os.X_OK)
        assert os.environ["CONF"] == os.getcwd() + "/lib" and sys.argv[1] == "--to=" + os.getcwd() + "/out"
        step = int(open("out/latest").read()) if os.path.exists("out/latest") else 0
        os.makedirs("out", exist_ok=True)
        open(f"out/{{step + lib.STEP}} $x", "w").write(str(step + lib.STEP))
        os.symlink(os.path.abspath(f"out/{{step + lib.STEP}} $x"), "out/new")
        os.replace("out/new", "out/latest")
        if step:
            open(os.path.abspath("data/x"))
    """)
    words = (*ALWAYS, "--env", f"CONF={root}/lib", root / "script.py", f"--to={root}/out")
    assert ".env. If the job needs it, name it with --ship-also" in project.run(*words).ok().stderr
    make(root, {"lib/__init__.py": "STEP = 2"})
    failed = project.run(*words)
    assert failed.returncode == 1 and f"{root}/data/x" in failed.stderr and "lacks data/" in failed.stderr
    assert contents(root / "out") == {"1 $x": "1", "3 $x": "3", "latest": "-> 3 $x"}
    project.run("--ship-also", "data", *words).ok()
    assert (root / "out/latest").read_text() == "5"


def test_no_fetch_and_fetch(project):
    said = project.run(*ALWAYS, "--no-fetch", "-c", "open('model', 'w').write('m')").ok().stderr
    job = re.search(r"`rankrun fetch (\S+)`", said)[1]
    assert not (project.folder / "model").exists()
    assert project.run("fetch", "nonesuch").returncode == 2
    assert project.run("fetch", job, cwd="/").ok().stdout == f"Fetched into {project.folder}: model\n"
    assert (project.folder / "model").read_text() == "m"
    assert "Nothing is waiting" in project.run("fetch", job).ok().stdout


def test_jobs_at_one_time_keep_their_own_code(project, tmp_path):
    project.write(f"""
        import os, time
        print("began")
        while not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
        open(open("name").read(), "w")
    """)
    jobs = []
    for name in ("first", "second"):
        project.write(name, "name")
        jobs.append(project.start(*ALWAYS, "script.py").wait_for("began"))
    (tmp_path / "go").touch()
    assert ["not here yet" in job.wait().ok().stderr for job in jobs] == [False, False]
    assert {"first", "second"} <= contents(project.folder).keys()


def test_what_a_job_leaves_running_keeps_its_copy_and_its_later_output(project, tmp_path):
    late = f"while [ ! -e {tmp_path}/go ]; do sleep 0.05; done; echo > late; echo > {tmp_path}/done"
    done = project.run(*ALWAYS, "--no-python", "sh", "-c", f"echo > early; ({late}) &").ok()
    assert "more may yet be written" in done.stderr and (project.folder / "early").exists()
    (tmp_path / "go").touch()
    until(lambda: "leftovers" not in project.run("ps").stdout and (tmp_path / "done").exists(), "their end")
    assert project.run("fetch").ok().stdout.endswith(": late\n")


def test_an_editable_install_leads_to_the_copy(project, tmp_path):
    root, site = project.folder, tmp_path / f"env/lib/python{sysconfig.get_python_version()}/site-packages"
    venv.create(tmp_path / "env")
    show = "import lib, os; print(os.path.relpath(lib.__file__))"
    make(site, {"a.pth": f"{HOME}\n{root}/src\n"})
    make(
        root,
        {"src/lib/__init__.py": "", "tools/run.py": show},
    )
    done = project.run(*ALWAYS, "tools/run.py", command=[tmp_path / "env/bin/python", "-m", "rankrun"])
    assert done.ok().stdout == "src/lib/__init__.py\n"


def test_a_function_s_paths_lead_to_the_copy_and_back(project):
    project.write("def size(): return 7", "lib.py")
    project.write("""
        import dataclasses, os, pathlib, lib, rankrun
        HERE = pathlib.Path(__file__).resolve().parent
        @dataclasses.dataclass
        class Config:
            out: str
        def work(config):
            assert HERE == pathlib.Path.cwd() == pathlib.Path(lib.__file__).parent
            assert "projects" in HERE.parts
            open(config.out, "a").write(str(lib.size()))
            return config, HERE
        config = Config(str(HERE / "model"))
        with rankrun.Launcher(1, backend=None, ship="always") as launcher:
            for text in ("7", "77"):
                assert launcher.run(work, config) == [(config, HERE)] and open("model").read() == text
    """)
    project.python("script.py").ok()


def test_a_script_outside_the_project_and_a_project_too_large(project, tmp_path):
    make(tmp_path, {"outside.py": "print('ran')"})
    assert project.run(*ALWAYS, tmp_path / "outside.py").ok().stdout == "ran\n"
    sparse(project.folder / "weights/big", 2 * 10**9)
    refused = project.run(*ALWAYS, "-c", "print('ran')")
    assert (refused.returncode, refused.stdout) == (125, "") and "weights/ (2 GB)" in refused.stderr
