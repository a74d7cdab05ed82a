"""What only the command line needs: options, summaries for a terminal, and serving."""
