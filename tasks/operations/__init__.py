"""What operators and beat do: pause, correct, verify, reread, erase, archive and export."""
