"""Carries the ranks' output to the console and the log folder.

The driver's thread also sends heartbeats, so it must never wait for a slow reader or a stalled disk. Each
destination therefore has a part on that thread, which only queues, and a thread that does the writing:

    on the driver's thread      the thread    what that works on
    console, with lines         writer        standard output and error
    logs, with line_times       disk          folder, with log_file and rotation
"""
