"""Turns a finished job into a file to look at: `rankrun report --html` and `--trace`.

course.py     the job's report and timeline, joined: when each rank ran, and how it ended
document.py   the page, of verdict.py, lanes.py, charts.py and tables.py, with style.py. It has no script
markup.py     the only maker of HTML, so that all else is text
trace.py      the same course as a Chrome trace
export.py     finds the job's files, and writes the result where the user is
"""
