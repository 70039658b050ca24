"""Stage 2, after capture: turns the export's dynamic sizes and guards into the IR's symbols and conditions.

`input_sizes` makes the symbols, `conditions` finds the values of them that a converted program accepts, and
`carried_sizes` finds those that need no check. The importer calls all three before it walks a graph.
"""
