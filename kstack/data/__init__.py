"""What is being predicted: tables, column types, ids, targets and folds."""
