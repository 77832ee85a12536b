"""Files that come in and go out: competition folders, prediction files and submissions."""
