"""What an operator looks at or changes: status, history, pausing, migration and registration."""
