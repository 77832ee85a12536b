"""Metrics, decision thresholds, and `Predictions` with their scores."""
