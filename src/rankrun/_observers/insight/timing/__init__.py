"""Samples where the ranks spend their time, and finds who or what holds the job up."""
