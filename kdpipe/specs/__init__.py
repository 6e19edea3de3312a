"""What a spec may say, how it is read, and the defaults that fill it in."""
