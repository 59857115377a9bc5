"""Passes that rewrite a module within a level or down to the next, one to a file."""
