"""Says where a job's time goes, and whether its ranks train one model. `--no-insight` turns all of it off.

timing/     samples each rank's line and waits, finds who holds the job up, and keeps the timeline
training/   compares fingerprints of the ranks' parameters and batches
steps.py    counts a rank's steps, for both and for --inject
"""
