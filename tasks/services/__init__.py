"""The embedded servers, child processes and the console."""
