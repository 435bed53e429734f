"""Ends while a child still compresses what it was given, and another has yet to upload."""

import subprocess


def main():
    global packer
    packer = subprocess.Popen("sleep 0.5; gzip > packed.gz", shell=True, stdin=subprocess.PIPE, text=True)
    packer.stdin.write("kept")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen("sleep 0.5; printf kept > uploaded", shell=True, start_new_session=True, **quiet)


if __name__ == "__main__":
    main()
