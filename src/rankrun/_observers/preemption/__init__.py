"""Turns a scheduler's warning into one call at which `rankrun.preempted()` becomes true on every rank."""
