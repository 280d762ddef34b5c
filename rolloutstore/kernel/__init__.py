"""The C core and its NumPy twin: gather, decode, convert, draw. It knows buffers, not files."""
