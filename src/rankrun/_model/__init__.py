"""Plain data that describes a job and its end, and the pure functions on it."""
