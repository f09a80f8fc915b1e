"""This checkout against an earlier commit, each run as a user runs it: by its commands, over HTTP and with SQL."""
