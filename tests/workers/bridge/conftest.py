from tests.doubles.pubsub_fixtures import any_pubsub, emulated_pubsub, emulator_host, pubsub  # noqa: F401
