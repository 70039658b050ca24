"""`report`: one offline page with an artifact's source and ops side by side."""
