"""The checks of `vlmflow doctor`, which prove a machine before a run is paid for."""
