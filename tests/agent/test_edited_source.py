"""A kept agent quotes the program as it is now."""

import json


def test_a_crash_after_an_edit_shows_the_new_line(cli):
    try:
        for code in ("os.abort()", "os.abort()  # after an edit"):
            script = cli.write(
                f"import os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{code}"
            )
            cli.run("--keep-warm=60", "--preload=json", "--log-dir=logs", script)
            assert cli.report()["causes"][0]["traceback"].endswith(f"    {code}\n")
    finally:
        for kept in json.loads(cli.run("ps", "--json").stdout):
            cli.run("stop", kept["id"]).ok()
