"""Running a command line as a Slurm batch job."""
