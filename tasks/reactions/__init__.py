"""Mirrors and messages, on one outbox.

A trigger records each changed row in `row_states`, in the transaction that changes it. `planning` turns those states
into `planned`, the things to send. `sending` sends them, and `settled` remembers each message's outcome for good.
"""
