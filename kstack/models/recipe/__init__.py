"""The default recipe's own pipeline steps and estimators, in scikit-learn's form."""
