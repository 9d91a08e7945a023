"""The command line. It parses, calls the workflow, and prints."""
