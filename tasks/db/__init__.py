"""PostgreSQL: connections, transactions, error classes, bulk writes and migrations."""
