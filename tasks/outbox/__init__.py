"""The one loop that delivers what is owed. A sink keeps its own table of that, written with the rows that change."""
