"""The store: a POSIX folder that is the record of what is done."""
