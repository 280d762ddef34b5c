"""One module for each format that a store exports to. `formats/exported.py` reads them back."""
