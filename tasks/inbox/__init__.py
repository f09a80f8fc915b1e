"""The inbox: events that an app records in its own transactions, and their move into the journal."""
