"""The template: a process on each node that imports the heavy libraries once, and then forks ranks.

Importing torch takes each rank seconds, and a fork takes milliseconds. `template` is the process, `safety`
checks that a fork can pass for a fresh rank, `review` that a kept template is still up to date, and `pages`
makes forks cheaper. The agent decides when to start one, and _plan/warmth what it imports.
"""
