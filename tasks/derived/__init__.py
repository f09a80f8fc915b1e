"""Derived tables: triggers record which rows are owed a recomputation, and an outbox sink recomputes them."""
