"""A job script with Kaldi's calling contract, unsafe quoting too: `NAME.pl [--option value]... LOG words`.

As run.pl it runs the job here. Under any other name it submits to Slurm, as ESPnet's slurm.conf would.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

FLAGS = {"--gpu": "--gres=gpu:{}", "--num_threads": "--cpus-per-task={}", "--num_nodes": "--nodes={}"}


def requoted(word):
    if len(word.split()) == 1 and word == word.strip():
        return word
    return f"'{word}'" if '"' in word else f'"{word}"'


def submit(options, script, done):
    flags = [FLAGS[name].format(value) for name, value in options if (name, value) != ("--gpu", "0")]
    sbatch = ["sbatch", "--parsable", "--export=PATH", "--ntasks-per-node=1", "--output=/dev/null", *flags]
    job = subprocess.check_output([*sbatch, script], text=True).strip()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(subprocess.call(["scancel", job]) or 2))
    while not (done.exists() and done.read_text()):
        time.sleep(0.05)


def main(name, *words):
    Path("script-words.json").write_text(json.dumps(words))
    options = []
    while words[0].startswith("-"):
        options.append(words[:2])
        words = words[2:]
    log, *words = words
    queue = Path(log).parent / "q"
    queue.mkdir(exist_ok=True)
    script, done = queue / "job.sh", queue / f"done.{os.getpid()}"
    log = shlex.quote(log)
    script.write_text(
        f"#!/bin/bash\ncd {shlex.quote(os.getcwd())}\n[ -f path.sh ] && . ./path.sh\n"
        f'echo "# Running on $(hostname)" > {log}\n( {" ".join(map(requoted, words))} ) >> {log} 2>&1\n'
        f'status=$?\necho "# Finished at $(date) with status $status" >> {log}\necho $status > {done}\n'
    )
    if name.endswith("run.pl"):
        subprocess.call(["bash", script])
    else:
        submit(options, script, done)
    return int(done.read_text() != "0\n")


sys.exit(main(*sys.argv))
