"""Stage 1: gets an `ExportedProgram`, by exporting a module (`export`) or loading a `.pt2` file (`saved_programs`).

The other modules serve those two. Most record or refuse what a plain export would silently lose: source ranges,
assignments, changing attributes and branches on sizes. `shapes` and `importer` read those records next.
"""
