"""What apps and operators read: tables, history, stored events, status, and waiting for a write."""
