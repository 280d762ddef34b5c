"""From a user's files to episodes, and from a store to other formats. It installs as `rolloutstore.converters`.

    find.py -> guess/ -> a recipe -> read/ -> audit.py

`reader.py` calls them in this order. `guess/` answers each question once, from samples. `read/` goes by the answers
alone. `containers/` opens files, and `formats/` has the libraries that state their own episodes.
"""
