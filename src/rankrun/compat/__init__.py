"""Drop-in replacements for other projects' launchers and test harnesses.

Each public module keeps one project's names, and runs its jobs through `_driver.api`. Its private
namesake has the rest. The manual lists how each differs from the original.
"""
