"""Files that come in and go out: competition folders and submissions."""
