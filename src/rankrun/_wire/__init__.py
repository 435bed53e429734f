"""Messages between rankrun's processes, and the frames, channels and loop that carry them."""
