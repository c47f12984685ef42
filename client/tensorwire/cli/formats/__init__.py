"""The readers of files, a module for each family. ``cli/files.py`` picks one by extension."""
