"""Read, adapt and convert the schedulers' own job files, which are called native files.

Nothing here knows a scheduler by name: each one supplies a `contract.Format`.

    detection     finds a file's format, and reads it
    adaptation    fits a native file's job to a target (for_target) or to a writer (for_writer)
    conversion    writes a job in any format

The other modules are what formats build their readers and writers from.
"""
