"""`review`: a local web page for deciding on an audit's proposals."""
