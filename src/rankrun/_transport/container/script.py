"""Writes the shell text that runs a node's bootstrap script in a container, and explains its failures.

Only the node knows which runtime and which devices it has, so the choices are made there, in POSIX sh. The
container gets the standard streams, and its variables from the environment: no command shows their values.
It ends when the agent does, which sees the end of its line to the driver as it would outside.
The shell's own names begin with an underscore, or they would overwrite a user's exported `gpus` or `state`.
"""

import shlex

from rankrun._base.errors import UsageError
from rankrun._model.options import Options
from rankrun._transport.container.image import (
    RUNTIME_VARIABLE,
    VARIABLES,
    Image,
    chosen_runtime,
    image_of,
    job_paths,
    kept_outside,
)
from rankrun._transport.table import in_words

# The statuses that this script reports in place of an agent's.
_NO_RUNTIME, _NO_FILE, _FAILED = 80, 81, 82

# It takes the first runtime that works. A docker that has no such field in its answer is podman in disguise.
# A rootless Docker maps its root to the user, as podman does.
_CHOICE = """
    usable() {{
        command -v "$1" >/dev/null || return;
        case ${{1##*/}} in (docker)
            _security=$("$1" info --format '{{{{.SecurityOptions}}}}' 2>&1 </dev/null) ||
                {{ _refusal=$_security; return 1; }};; esac;
    }};
    _runtime=; _refusal=;
    for _each in {programs}; do if usable "$_each"; then _runtime=$_each; break; fi; done;
    [ "$_runtime" ] || {{ printf %s "$_refusal"; exit {status}; }};
"""
# The flags gather in "$@". A folder is mounted once, and --mount reads its value as a line of CSV.
_MOUNTS = """
    _mounted=' / ';
    case ${{_runtime##*/}} in (apptainer|singularity) _mounted=" / /tmp $HOME ";; esac;
    _state=${{XDG_STATE_HOME:-$HOME/.local/state}}/rankrun;
    mkdir -p -m 700 "$_state" 2>/dev/null;
    set --;
    for _each in /tmp "$HOME" "$TMPDIR" "$_state" {paths}; do
        case $_mounted in (*" $_each "*) continue;; esac;
        case $_each in (/*) [ -e "$_each" ] || continue;; (*) continue;; esac;
        _mounted="$_mounted$_each ";
        _each=$(printf %s "$_each" | sed 's/"/""/g');
        set -- "$@" --mount "type=bind,\\"source=$_each\\",\\"destination=$_each\\"";
    done;
    _gpus=$(nvidia-smi --query-gpu=uuid --format=csv,noheader 2>/dev/null </dev/null) || _gpus=;
"""
_APPTAINER = """
    if [ "$_gpus" ]; then set -- "$@" --nv; elif [ -e /dev/kfd ]; then set -- "$@" --rocm; fi;
    exec "$_runtime" exec --pwd / "$@" {flags} {image} /bin/sh -c "$_script" sh "$node";
"""
# Docker's daemon is outside Slurm's job, and would see other jobs' GPUs and number them all anew.
_DOCKER = """
    case ${{_runtime##*/}} in
    (docker)
        case $_security in (*rootless*) ;; (*)
            set -- "$@" --user "$(id -u):$(id -g)";
            for _each in $(id -G); do set -- "$@" --group-add "$_each"; done;
            set -- "$@" --ulimit memlock=-1;;
        esac;
        case $_gpus:$SLURM_JOB_ID in
        (:*) ;;
        (*:) set -- "$@" --gpus all;;
        (*) set -- "$@" --gpus "\\"device=$(echo $_gpus | tr ' ' ,)\\"";;
        esac;;
    (*)
        set -- "$@" --pids-limit=-1;
        [ -z "$_gpus" ] || set -- "$@" --device nvidia.com/gpu=all;;
    esac;
    for _each in /dev/infiniband /dev/kfd /dev/dri; do [ -e $_each ] && set -- "$@" --device $_each; done;
    for _each in $(awk 'BEGIN {{ for (n in ENVIRON) if (n ~ /^[A-Za-z_][A-Za-z0-9_]*$/) print n }}'); do
        case $_each in ({outside}|AWKPATH|AWKLIBPATH) ;; (*) set -- "$@" --env "$_each";; esac;
    done;
    exec "$_runtime" run --rm --interactive --log-driver=none --network=host --ipc=host --pid=host --uts=host
        --security-opt label=disable --workdir / --entrypoint /bin/sh "$@" {flags} {image}
        -c "$_script" sh "$node";
"""
# The script always ends well, and has then reported for itself.
_RUN = """
    _told=$(exec 2>&1 >&5 5>&- 6>&-; case ${{_runtime##*/}} in (docker|podman) {docker} esac; {apptainer});
    _status=$?;
    if [ $_status = 0 ]; then printf '%s\\n' "$_told" >&6; exit 0; fi;
    printf '%s\\n%s %s' "$_told" "${{_runtime##*/}}" $_status; exit {status}
"""
# A runtime may need these itself, and each sets them anew inside.
_RUNTIMES_OWN = ("PATH", "LD_LIBRARY_PATH")


def enclosing(script: str, options: Options) -> str:
    """Returns commands that run `script` in the container, with $node as its $1. Raises UsageError.

    They print only what explains a failure. Descriptors 5 and 6 are for the script's own two streams.
    """
    image, (runtime, words) = image_of(options), chosen_runtime()
    if runtime and runtime not in _able(image):
        raise UsageError(
            f"{RUNTIME_VARIABLE} names {runtime}, which cannot run {options.image} here. "
            f"That takes {in_words(_able(image))}."
        )
    outside, flags = kept_outside(), shlex.join(words[1:])
    apptainer = _APPTAINER.format(
        flags=flags, image=shlex.quote(image.path or image.uri or f"docker://{image.reference}")
    )
    docker = _DOCKER.format(flags=flags, image=shlex.quote(image.reference), outside="|".join(outside))
    steps = [
        _CHOICE.format(programs=shlex.join(words[:1] or _able(image)), status=_NO_RUNTIME),
        f"[ -e {shlex.quote(image.path)} ] || exit {_NO_FILE};" if image.path else "",
        _MOUNTS.format(paths=shlex.join(job_paths(options))),
        *(f"unset {name};" for name in outside if name not in _RUNTIMES_OWN),
        *(f"export {name}={value};" for name, value in VARIABLES.items()),
        _RUN.format(docker=docker, apptainer=apptainer, status=_FAILED),
    ]
    return f"_script={shlex.quote(script)}; " + " ".join(_on_one_line(step) for step in steps if step)


def diagnosis(status: int, words: str, options: Options) -> str | None:
    """Says in a clause why the container did not start or has ended, with the cure."""
    image = image_of(options)
    if status == _NO_RUNTIME:
        wanted = in_words(chosen_runtime()[1][:1] or _able(image))
        if words:
            return (
                "its Docker cannot be used. Start the daemon, and see that `docker info` works "
                f"for your user there.\n{words}"
            )
        return (
            f"--image {options.image} needs {wanted}, which the node does not have on its PATH. "
            f"Install that there, or give its path in {RUNTIME_VARIABLE}."
        )
    if status in (126, 127):
        missing = options.python or "python3 or python on its PATH"
        return (
            f"the image {options.image} has no {missing}, or that does not start. "
            f"Name the image's Python with --python, or take an image with Python 3.10 or later.\n{words}"
        )
    if status == _NO_FILE:
        return (
            f"the image {image.path} does not exist there. "
            "Put it at that path on every node, or name an image in a registry."
        )
    if status == _FAILED and words:
        *said, last = words.splitlines()
        runtime, _, ending = last.partition(" ")
        return (
            f"{runtime} ended with status {ending} while it ran {options.image}. Check the image's name, "
            f"that the node may pull it, and that it has /bin/sh. {RUNTIME_VARIABLE} can name another "
            "runtime, or add flags.\n" + "\n".join([line for line in said if line.strip()][-6:])
        )
    return None


def _able(image: Image) -> list[str]:
    """Lists the runtimes that can run it, in the order in which they are tried."""
    return ["apptainer", "singularity", *(["docker", "podman"] if image.reference else [])]


def _on_one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.strip().split("\n"))
