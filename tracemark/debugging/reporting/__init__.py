"""Implements `report`, one offline page with an artifact's source and ops side by side.

`contents` makes the page's tables and `heat` its figures. `report` joins them with the files in `page/`.
"""
