"""What rankrun keeps on disk about jobs, for later commands to read: ledgers, logs and what is running."""
