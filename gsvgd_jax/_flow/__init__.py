"""The moment flow and the particles that it carries."""
