"""A folder for a command's PYTHONPATH. Whatever else stood here could replace a module of the program's."""
