"""Code that ships in the bundle. It imports nothing from kdpipe."""
