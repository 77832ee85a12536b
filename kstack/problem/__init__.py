"""What is being predicted: tables, ids, target, folds, metrics and predictions."""
