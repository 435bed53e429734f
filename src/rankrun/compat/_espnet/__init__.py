"""ESPnet's launcher: its flags, the commands of each mode, the log, and the job that runs them."""
