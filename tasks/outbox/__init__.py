"""The outbox: one loop that delivers the pending work of every sink.

Each sink keeps that work in its own table, which is written in the transaction that changes the rows.
"""
