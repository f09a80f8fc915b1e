"""Declaring projectors and their rows, and the driver that folds events onto rows."""
