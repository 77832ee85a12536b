"""Members that are estimators: their options, the tables they get, and how they are fitted."""
