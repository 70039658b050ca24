"""Implements `report`, one offline page with an artifact's source and ops side by side.

`contents` makes the page's tables, `heat` its figures, and `names` what its search needs. `report` joins them with the
files in `page/`. `notebook` displays a report, a profile or a comparison in a notebook.
"""
