"""Reactions: mirrors and notifies.

A trigger records each changed row in the table `row_states`, in the transaction that changes it. `planning` turns those
states into messages or rows to send, in the table `planned`. `sending` sends them, and the table `settled` keeps each
message's outcome for ever.
"""
