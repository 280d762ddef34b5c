"""One module a contender, with `build(data, folder, **layout)` and `batches(job, **mode)`."""
