"""An audit's report, and the pages and spreadsheets that present results."""
