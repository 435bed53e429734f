"""Where the ranks' output goes: the console and the log folder, each written off the driver's thread."""
