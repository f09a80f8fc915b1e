"""The service behind the pytest fixture. It acts only on servers that it has started, and nothing else imports it."""
