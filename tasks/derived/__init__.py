"""Derived tables: a trigger records which rows are owed, and a sink of the outbox recomputes them."""
