"""Members that combine the predictions of the level below."""
