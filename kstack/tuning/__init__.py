"""Tuning a member with Optuna."""
