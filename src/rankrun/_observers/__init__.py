"""The features that watch a job. Each has a folder with its messages and its driver, agent and rank parts."""
