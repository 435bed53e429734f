"""torch's MultiProcessTestCase: the caller's side in jobs.py and processes.py, and the ranks' in rank.py.

The workers of `_testing` merge their ranks' results by rules of their own. Here each process has an exit
code, which suites read and set expectations for, so each test is a plain job.
"""
