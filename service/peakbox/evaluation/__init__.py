"""Evaluation of a model on an annotated dataset."""
