"""Messages between rankrun's processes, and the frames, channels and loop that carry them.

It is all rankrun's own, since an agent may use only the standard library and must start in milliseconds.
"""
