"""Who asked for a change or an export, and the record of it."""
