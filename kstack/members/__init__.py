"""What a level fits: estimators with their options, combiners, and imported predictions."""
