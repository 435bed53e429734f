"""Each use of an installer's private parts, kept apart since a new release may break it."""
