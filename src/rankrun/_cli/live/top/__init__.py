"""Implements `rankrun top`.

feed.py     asks the job every few seconds, and prints each answer as a line of JSON. It runs where the job is
screen.py   runs a feed in a fork, and shows its lines on the user's terminal, so no question can block a key
table.py    lays one answer out
"""
