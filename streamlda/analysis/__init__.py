"""Evaluation, cross-validation, feature selection and significance tests."""
