"""What submit freezes, what it leaves to the job, and how long it keeps a snapshot."""

import marshal
import os
import shutil
import stat
import sys
import tarfile

from rankrun._cli.submit import commands
from rankrun._cli.submit.freezing import choosing, packing
from rankrun._model.program import Program
from rankrun._shipping import listing

COUNTING = """
    import os
    for _ in range(2):
        count = int(open("state.yaml").read()) + 1
        with open("draft", "w") as file:
            file.write(str(count))
        os.replace("draft", "state.yaml")
    print(count)
"""


def test_a_job_reads_what_it_wrote_after_a_requeue_too_and_so_does_the_next_job(cli, queue, project):
    project({"count.py": COUNTING, "state.yaml": "0"})
    first, second = queue.submit("count.py"), queue.submit("count.py")
    project({"count.py": "print('new')"})
    assert [queue.run(job).ok().stdout for job in (first, first, second)] == ["2\n", "4\n", "6\n"]


def test_a_job_reads_what_the_one_before_made_anew_outside_the_project(cli, queue, project, tmp_path_factory):
    out = tmp_path_factory.mktemp("scratch") / "run"
    make = f"import os, shutil; shutil.rmtree('{out}'); os.mkdir('{out}')\n"
    make += f"for name in 'config.yaml', 'sample.json': open('{out}/' + name, 'w').write('new')"
    project({"make.py": make, "show.py": "import sys; print(open(sys.argv[1]).read())"})
    out.mkdir()
    (out / "config.yaml").write_text("of an earlier run")
    first, second = queue.submit("make.py"), queue.submit("--log-dir=logs", "show.py", out / "config.yaml")
    assert [queue.run(job).ok().stdout for job in (first, second)] == ["", "new\n"]
    markers = marshal.loads(next(cli.folder.glob("logs/frozen-*/index")).read_bytes())["written"]
    assert not [name for name in os.listdir(markers) if name.endswith("sample.json")]


def test_a_job_that_writes_over_a_version_that_it_did_not_see_keeps_that(cli, queue, project):
    add = "text = open('results.json').read(); open('results.json', 'w').write(text + ' job')"
    project({"add.py": add, "results.json": "first"})
    job = queue.submit("add.py")
    project({"results.json": "first second"})
    said = queue.run(job).ok().stderr
    (kept,) = cli.folder.glob("results.json.before-*")
    assert kept.read_text() == "first second" and str(kept) in said


def test_configuration_that_a_shell_script_may_write_is_not_frozen(cli, project):
    run = "# see b.yaml\nsed -i s/1/2/ conf/a.yaml\npython x.py --config conf/a.yaml --cfg=b.yaml"
    project({"run.sh": run, "conf/a.yaml": "", "b.yaml": ""})
    files, notes = chosen_in(cli.folder, "bash", "run.sh", kind="command")
    assert files == {"run.sh", "b.yaml"} and "may write a.yaml," in notes
    assert "b.yaml" not in chosen_in(cli.folder, "sh", "-c", "echo 1 >b.yaml; true", kind="command")[0]


def test_a_job_that_submits_the_next_hands_on_its_own_code(cli, queue, project):
    again = "subprocess.run([sys.executable, '-m', 'rankrun', 'submit', 'next.py'], check=True)"
    project({"first.py": f"import subprocess, sys; {again}", "next.py": "print('old')"})
    job = queue.submit("--log-dir=logs", "first.py")
    project({"next.py": "print('new')"})
    queue.run(job, env=queue.variables_for(job + 1)).ok()
    shutil.rmtree(cli.folder / "logs")
    assert queue.run(job + 1).ok().stdout == "old\n"


def test_shell_scripts_are_frozen_and_still_find_the_project(cli, queue, project):
    run = f"""
        #!/usr/bin/env bash
        cd "$(dirname "${{BASH_SOURCE[0]}}")/.." && echo old "$0" "$1" "$FROM" > out
        "{sys.executable}" tool.py >> out
    """
    envfile = 'FROM="old $(dirname "$BASH_SOURCE")"\r\nPYTHONPATH=/replaced'
    project({"a b/run.sh": run, "a b/env.sh": "\ufeff" + envfile, "tool.py": "print('old')"})
    job = queue.submit("--envfile", "a b/env.sh", "--log-dir=12:30", "--no-python", "a b/run.sh", "$x")
    project({"a b/run.sh": "echo new", "a b/env.sh": "FROM=new", "tool.py": "print('new')"})
    queue.run(job).ok()
    assert (cli.folder / "out").read_text() == f"old a b/run.sh $x old {cli.folder}/a b\nold\n"


def test_a_script_that_adds_to_an_empty_pythonpath_still_gets_the_working_folder(cli, queue, project):
    tool = f'"{sys.executable}" bin/tool.py'
    run = f"{tool} 2>/dev/null; PYTHONPATH=$PYTHONPATH:lib {tool}"
    project({"run.sh": run, "bin/tool.py": "import top", "top.py": "print('old')"})
    job = queue.submit("--no-python", "sh", "-u", "run.sh")
    project({"run.sh": "", "top.py": "print('new')"})
    assert queue.run(job, env={"PYTHONPATH": None}).ok().stdout == "old\n"


def test_a_snapshot_is_private_can_be_declined_and_is_never_silently_missed(cli, queue, project):
    project({"train.py": "print('old')"})
    live, frozen = (queue.submit(flag, "--log-dir=logs", "train.py") for flag in ("--no-freeze", "--freeze"))
    project({"train.py": "print('new')"})
    assert queue.run(live).ok().stdout == "new\n"
    (folder,) = cli.folder.glob("logs/frozen-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    with tarfile.open(folder / "code.tar") as archive:
        assert archive.getnames() == ["train.py"]
    folder.rename(cli.folder / "moved")
    result = queue.run(frozen)
    assert result.returncode == 125 and "cannot use the code that was frozen" in result.stderr


def chosen_in(folder, *words, kind="script"):
    chosen = choosing.choose(Program(kind, words[0], list(words[1:])), None, str(folder))
    return {os.path.relpath(path, folder) for path in chosen.files}, " ".join(chosen.notes)


def test_code_and_configuration_are_chosen_but_no_data_state_or_secret(cli, project):
    tracked = ["pkg/a.py", "sizes.json"]
    project(dict.fromkeys([*tracked, "table.csv"], "") | {".gitignore": "scratch\ndata"})
    new = ["new.py", "new.yaml", "ds_config.json", "configs/x/y.json", "given.json", "data/setup.json"]
    new += ["scratch/try.py", "scratch/helper.py"]
    others = [
        "state.json",
        "runs/1/config.yaml",
        "runs/1/model.pt",
        "secrets.yaml",
        "data/a.py",
        "data/b.json",
    ]
    project(dict.fromkeys(new + others, ""))
    os.truncate(cli.folder / "runs/1/model.pt", 2 * listing.MOST_BYTES)
    words = ["given.json", "--config=data/setup.json", "data/b.json", "secrets.yaml", "table.csv", "x" * 5000]
    assert chosen_in(cli.folder, "scratch/try.py", *words) == ({*tracked, *new}, "")
    project({"run.sh": "export PYTHONPATH=.", "good.sh": "export PYTHONPATH=.:$PYTHONPATH"})
    assert "run.sh replaces PYTHONPATH" in chosen_in(cli.folder, "bash", "run.sh", kind="command")[1]
    assert chosen_in(cli.folder, "bash", "good.sh", kind="command")[1] == ""


def test_a_project_that_is_too_large_has_its_nearest_code_frozen(cli, monkeypatch):
    for name in ("train.py", "lib/a.py", "lib/deep/b.py", "env/pyvenv.cfg", "env/c.py", "a.yaml"):
        cli.write("", name)
    monkeypatch.setattr(listing, "MOST_FILES", 3)
    files, notes = chosen_in(cli.folder, "train.py")
    assert files == {"train.py", "lib/a.py", "lib/deep/b.py"} and "has over 3 files." in notes
    monkeypatch.setattr(choosing, "MOST_FROZEN", 2)
    files, notes = chosen_in(cli.folder, "train.py")
    assert files == {"train.py", "lib/a.py"} and f"such as {cli.folder}/lib/deep/b.py" in notes


def test_old_snapshots_in_a_log_folder_go_once_their_jobs_have_left_the_queue(cli, monkeypatch):
    monkeypatch.setattr(commands, "queued", lambda: {"0"})
    cli.write("mine", "frozen-lake/result")
    folders = [packing.pack(choosing.Chosen(str(cli.folder), {}, []), str(cli.folder)) for _ in range(13)]
    for job_id, folder in enumerate(folders):
        if job_id != 1:  # which is about to be submitted
            packing.hand_over(folder, str(job_id))
    assert [index for index, folder in enumerate(folders) if not os.path.exists(folder)] == [2]
    assert (cli.folder / "frozen-lake/result").exists()
