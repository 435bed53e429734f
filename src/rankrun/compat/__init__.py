"""Drop-in replacements for other projects' launchers and test harnesses."""
